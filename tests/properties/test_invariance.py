"""With invariant=True, a document's rows have the bits of one whole call on it alone, by whichever route they come."""

import contextlib
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import attnloom
from attnloom import masks, scores

SLOPES, SINKS = torch.linspace(0.001, 0.3, 16), torch.linspace(-1, 3, 16)


class Variant(NamedTuple):
    dtype: torch.dtype
    heads: tuple
    dims: tuple
    window: int | None = None
    has_scores: bool = False
    listed: int = 0  # keys that each query selects, besides its window


VARIANTS = {
    "causal": Variant(torch.bfloat16, (8, 2), (64, 64)),
    "window, scores and sinks": Variant(torch.float32, (3, 3), (19, 40), window=700, has_scores=True),
    "selected": Variant(torch.bfloat16, (6, 1), (64, 64), window=20, listed=150),
}
MORE_VARIANTS = {
    "dim 128": Variant(torch.bfloat16, (16, 2), (128, 128), has_scores=True),
    "float16": Variant(torch.float16, (14, 2), (128, 128), window=300),
    "dim 256": Variant(torch.bfloat16, (4, 2), (256, 256)),
    "wide": Variant(torch.bfloat16, (4, 1), (320, 264)),
    "odd bfloat16": Variant(torch.bfloat16, (2, 1), (71, 33), window=600),
}


class Document(NamedTuple):
    """Each is `[token, ...]`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    lists: torch.Tensor


class Routes:
    """Each method gives (document, first row, out, lse) for some runs of rows."""

    def __init__(self, target, variant, seed, longest):
        self.target, self.variant, self.seed, self.random = target, variant, seed, random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        lengths = self.random.randint(longest // 2, longest), self.random.randint(1, longest // 4), 1 + seed % 40
        self.documents = [self.document(length) for length in lengths]

    def document(self, length):
        (heads, kv_heads), (dim, v_dim) = self.variant.heads, self.variant.dims
        shapes = (heads, dim), (kv_heads, dim), (kv_heads, v_dim)
        q, k, v = (torch.randn(length, *shape, generator=self.generator) for shape in shapes)
        k *= 1 + 3 * torch.rand(length, 1, 1, generator=self.generator) ** 20  # so that a row's maximum keeps rising
        lists = torch.randint(length, (length, 1, self.variant.listed or 1), generator=self.generator)
        return Document(
            *(x.to(self.target.device, self.variant.dtype) for x in (q, k, v)), lists.to(self.target.device)
        )

    def call(self, function, *arrays, lists, ids=None, **options):
        variant, device, heads = self.variant, self.target.device, self.variant.heads[0]
        mask = masks.sliding_window(variant.window) if variant.window else masks.causal()
        if variant.listed:
            mask |= masks.selected(lists) & masks.causal()
        if variant.has_scores:
            options["score"] = [scores.softcap(20.0), scores.alibi(SLOPES[:heads].to(device))]
            options["sinks"] = SINKS[:heads].to(device)
        options |= {"mask": mask if ids is None else mask & masks.documents(ids), "backend": self.target.backend}
        with mock.patch.object(torch, "get_num_threads", return_value=self.random.choice([1, 2, 3, 7])):
            return function(*arrays, **options, invariant=True, return_lse=True)

    def attend(self, q, k, v, lists, **options):
        """From `[batch, token, ...]`, in either layout."""
        layout = self.random.choice(["bshd", "bhsd"])
        swap = (lambda x: x) if layout == "bshd" else (lambda x: x.transpose(1, 2))
        arrays = (swap(x).contiguous() for x in (q, k, v))
        results = self.call(attnloom.attention, *arrays, lists=lists.transpose(1, 2), layout=layout, **options)
        return [swap(x.detach()) for x in results]

    def whole(self):
        for number, document in enumerate(self.documents):
            yield number, 0, *(x[0] for x in self.attend(*(x[None] for x in document)))

    def packed(self):
        """Two rows, in each of which the documents lie in another order between padding. Gradients are wanted."""
        rows, ids, starts, padding = [], [], [], self.random.randint(3, 90)
        for _ in range(2):
            order = self.random.sample(range(len(self.documents)), len(self.documents))
            before = self.random.randint(1, padding - 1)
            parts = [(-1, self.document(before)), *((n, self.documents[n]) for n in order)]
            parts.append((-1, self.document(padding - before)))
            firsts = [sum(len(part.q) for _, part in parts[:place]) for place in range(len(parts))]
            moved = [part._replace(lists=part.lists + first) for (_, part), first in zip(parts, firsts, strict=True)]
            rows.append(Document(*map(torch.cat, zip(*moved, strict=True))))
            ids.append(torch.cat([torch.full((len(part.q),), number) for number, part in parts]))
            starts.append({number: first for (number, _), first in zip(parts, firsts, strict=True) if number >= 0})
        q, k, v, lists = map(torch.stack, zip(*rows, strict=True))
        results = self.attend(q.requires_grad_(), k, v, lists, ids=torch.stack(ids).to(q.device))
        for row, of_row in enumerate(starts):
            for number, first in of_row.items():
                yield number, 0, *(x[row, first : first + len(self.documents[number].q)] for x in results)

    def chunk(self, number, sizes):
        """Its first row, and the one after its last."""
        length = len(self.documents[number].q)
        size = min(self.random.choice(sizes), length)
        start = self.random.choice([length - size, self.random.randint(0, length - size)])
        return start, start + size

    def chunked(self):
        q, k, v, lists = self.documents[0]
        for sizes in [1], [2, 9, 16], [17, 50, 200]:
            start, stop = self.chunk(0, sizes)
            keys = self.random.choice([stop, len(k)])
            arrays = q[start:stop], k[:keys], v[:keys], lists[start:stop]
            yield 0, start, *(x[0] for x in self.attend(*(x[None] for x in arrays), q_offset=start))

    def paged(self, sizes=(1, 2, 5, 40, 150)):
        numbers = [0, *self.random.choices(range(len(self.documents)), k=self.random.randint(0, 3))]
        self.random.shuffle(numbers)
        chunks, page_size = [self.chunk(number, sizes) for number in numbers], self.random.choice([1, 16, 24, 256])
        requests = [(self.documents[number], *chunk) for number, chunk in zip(numbers, chunks, strict=True)]
        width = max(-(-stop // page_size) for _, stop in chunks)
        table = torch.randperm(len(numbers) * width, generator=self.generator).view(-1, width).to(self.target.device)
        pools = [x.new_full((table.numel(), page_size, *x.shape[1:]), torch.nan) for x in self.documents[0][1:3]]
        for pages, (document, _, stop) in zip(table, requests, strict=True):
            keys = torch.arange(stop, device=table.device)
            for pool, x in zip(pools, document[1:3], strict=True):
                pool[pages[keys // page_size], keys % page_size] = x[:stop]
        q, lists = (torch.cat([document[field][start:stop] for document, start, stop in requests]) for field in (0, 3))
        starts, stops = torch.tensor(chunks, device=table.device).T
        q_lengths = None if sizes == (1,) else stops - starts
        results = self.call(attnloom.paged_attention, q, *pools, table, stops, lists=lists, q_lengths=q_lengths)
        pieces = zip(*(x.split([stop - start for start, stop in chunks]) for x in results), strict=True)
        for number, (start, _), piece in zip(numbers, chunks, pieces, strict=True):
            yield number, start, *piece

    def decoded(self):
        return self.paged(sizes=(1,))

    def compare(self, wholes, route):
        for number, start, *results in route():
            for name, got, whole in zip(("out", "lse"), results, wholes[number][2:], strict=True):
                expected = whole[start : start + len(got)]
                assert torch.equal(got, expected), (
                    f"seed {self.seed}, {route.__name__}: {(got != expected).float().mean():.1%} of {name} differs "
                    f"in rows {start} to {start + len(got)} of {len(whole)}"
                )


def check(target, variant, seeds):
    """Returns how many routes the back end accepted."""
    is_interpreted, accepted = target.backend != "cpu" and target.device == "cpu", set()
    longest = 2500 if target.device == "cpu" else 9000  # several segments
    for seed in seeds[: len(seeds) // 6 + 1] if is_interpreted else seeds:
        few = 12 if variant.listed else 150  # each query has a program of its own
        routes = Routes(target, variant, seed, few if is_interpreted else longest if seed % 3 == 0 else 700)
        try:
            wholes = list(routes.whole())
        except attnloom.UnsupportedError:
            return 0
        for route in routes.packed, routes.chunked, routes.paged, routes.decoded:
            with contextlib.suppress(attnloom.UnsupportedError):
                routes.compare(wholes, route)
                accepted.add(route.__name__)
    return len(accepted)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "dim 256"])
def test_a_long_request_among_short_ones(torch_target, name):
    """On `hopper` its later segments are longer, and run side by side while the others' run in turn."""
    if torch_target.device == "cpu" or torch_target.backend == "portable":
        pytest.skip("too long but for a GPU's kernels")
    routes = Routes(torch_target, (VARIANTS | MORE_VARIANTS)[name], 0, 100)
    routes.documents = [routes.document(length) for length in (90_000, 5000, 300)]
    wholes = list(routes.whole())
    for route in routes.chunked, routes.paged, *[routes.decoded] * 6:
        routes.compare(wholes, route)


@pytest.mark.parametrize("name", [*VARIANTS, *MORE_VARIANTS])
def test_every_route_gives_the_same_bits(torch_target, name, seeds):
    if name in MORE_VARIANTS and torch_target.device == "cpu" and len(seeds(1)) < 2:
        pytest.skip("only on a GPU, or with PROPERTY_SCALE")
    accepted = check(torch_target, (VARIANTS | MORE_VARIANTS)[name], seeds(5))
    if torch_target.backend in ("cpu", "triton") or (accepted and torch_target.backend == "hopper"):
        assert accepted == 4
    elif not accepted:
        pytest.skip("the back end does not promise it")

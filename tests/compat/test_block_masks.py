"""`create_block_mask` builds no tables and gives the eager result, whatever its function is and however it travels."""

import copy
import functools
import pickle

import pytest
import torch
from torch.nn.attention import flex_attention as original
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from attnloom import compat, masks
from tests.torch_frontend.support import Compiled, dense, normal

Q = normal(1, 2, 19, 8).detach()
IDS = torch.arange(19) // 7


def within(b, h, i, j, *, ids=IDS, width=4):
    return (ids[i] == ids[j]) & (abs(i - j) < width)


class Within(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ids", IDS)

    def forward(self, b, h, i, j):
        return within(b, h, i, j, ids=self.ids)


class Plain:
    def __call__(self, b, h, i, j):
        return within(b, h, i, j)

    def method(self, b, h, i, j):
        return within(b, h, i, j)


MODULE, PLAIN, PARTIAL = Within(), Plain(), functools.partial(within, width=4)
CALLABLES = {
    "lambda": lambda: lambda b, h, i, j: within(b, h, i, j),
    "partial": lambda: functools.partial(within, ids=IDS + 1),
    "partial-from-outside": lambda: PARTIAL,
    "object": lambda: PLAIN,
    "method": lambda: PLAIN.method,
    "module": lambda: MODULE,
    "and_masks": lambda: original.and_masks(PARTIAL, original.or_masks(PLAIN.method)),
    "stock": lambda: masks.documents(IDS) & masks.band(3, 3),
}
WANTED = dense(Q, Q, Q, mask=within)


@pytest.fixture(autouse=True)
def no_tables(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("torch's dense mask was built")

    monkeypatch.setattr(original, "create_block_mask", refuse)


def create(function=PARTIAL):
    return compat.create_block_mask(function, None, None, 19, 19, "cpu", 4)


def attend(block_mask):
    return compat.flex_attention(Q, Q, Q, block_mask=block_mask)


def compiled(function, **options):
    return Compiled(function, backend="eager", dynamic=False, **options)


@pytest.mark.parametrize("name", CALLABLES)
def test_every_kind_of_callable(name):
    make = CALLABLES[name]
    torch.testing.assert_close(compiled(lambda: attend(create(make())))(), WANTED)
    torch.testing.assert_close(compiled(attend)(create(make())), WANTED)


def across_a_graph_break():
    block_mask = create(functools.partial(within, width=4))
    torch._dynamo.graph_break()
    return attend(block_mask)


JOURNEYS = {
    "returned": lambda: attend(compiled(lambda: create(functools.partial(within, width=4)))()),
    "compiled-constructor": lambda: attend(compiled(compat.create_block_mask)(PLAIN.method, 1, 1, 19, 19, "cpu")),
    "graph-break": lambda: compiled(across_a_graph_break, fullgraph=False)(),
    "moved": lambda: compiled(lambda masks: attend(masks["local"].to("cpu")))({"local": create()}),
    "checkpoint": lambda: compiled(lambda: checkpoint(attend, create(), use_reentrant=False))(),
    "copied": lambda: attend(copy.copy(copy.deepcopy(create(MODULE)))),
    "pickled": lambda: attend(pickle.loads(pickle.dumps(create()))),
    "tree_map": lambda: attend(tree_map(lambda x: x, [create()])[0]),
}


@pytest.mark.parametrize("name", JOURNEYS)
def test_every_way_to_pass_one(name):
    torch.testing.assert_close(JOURNEYS[name](), WANTED)


@pytest.mark.long
def test_torch_can_flatten_one_and_change_its_function(monkeypatch):
    monkeypatch.undo()
    block_mask = create(within)
    torch.testing.assert_close(attend(block_mask._unflatten(*block_mask._flatten())), WANTED)
    # Only partial blocks ask the new function, as in FlexAttention.
    theirs = original.create_block_mask(within, None, None, 19, 19, "cpu", 4)
    block_mask.mask_mod = theirs.mask_mod = lambda b, h, i, j: j <= i
    torch.testing.assert_close(compiled(attend)(block_mask), attend(theirs))

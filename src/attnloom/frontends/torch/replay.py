"""A pass that came down to one launch, run again on like tensors with none of the Python that led to it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnloom.backends.protocol import Launch
from attnloom.frontends.torch.allocation import Allocation, allocate
from attnloom.frontends.torch.internals import likeness
from attnloom.frontends.torch.tensors import Tensors, may_use_tf32


class Replay(NamedTuple):
    is_like: Callable[..., bool]
    state: tuple[Any, ...]
    launch: Launch
    allocations: list[Allocation]
    fixed: Sequence[Tensor]  # kept alive for their addresses
    fixed_addresses: list[int]
    pick_inputs: Callable[[list[int]], Any]
    pick_results: Callable[[list[Tensor]], Any]

    def __call__(self, *given: Tensor) -> tuple[Tensor, ...] | None:
        """None if anything but the tensors' values differs from the recording."""
        is_like, state, launch, allocations, _, fixed_addresses, pick_inputs, pick_results = self
        if not is_like(*given) or _state(given[0]) != state:
            return None
        if not _is_aligned(addresses := [*map(Tensor.data_ptr, given)]):
            return None
        outputs = allocate(allocations, given[0])
        launch([*pick_inputs(addresses + fixed_addresses), *map(Tensor.data_ptr, outputs)], state[0])
        return pick_results(outputs)  # type: ignore[no-any-return]


class Tape(Tensors):
    """Remembers its last launch."""

    _last: tuple[Launch, Sequence[Tensor], list[Tensor]] | None = None

    def run(self, launch: Launch, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = super().run(launch, inputs)
        self._last = launch, inputs, outputs
        return outputs

    def replay(
        self, given: Sequence[Tensor], results: Sequence[Tensor], memo: dict[Any, Any] | None, *fixed: Tensor
    ) -> Replay | None:
        """None unless that launch read nothing but these tensors and the memo's, and wrote all of the results.

        The `given` ones differ from run to run. A result may be a view of a whole output.
        """
        state = _state(given[0])
        if self._last is None or state[0] is None or may_use_tf32(given[0]):
            return None
        launch, inputs, outputs = self._last
        fixed += tuple(x for x in list((memo or {}).values()) if isinstance(x, Tensor))
        known, written = [x.data_ptr() for x in (*given, *fixed)], [(x.data_ptr(), x.nbytes) for x in outputs]
        try:
            sources = [known.index(x.data_ptr()) for x in inputs]
            places = [written.index((x.data_ptr(), x.nbytes)) for x in results]
        except ValueError:
            return None
        is_ambiguous = len({*known}) < len(known)
        if is_ambiguous or not _is_aligned(known[: len(given)]) or not (is_like := likeness(given)):
            return None
        views = dict(enumerate(outputs)) | dict(zip(places, results, strict=True))
        allocations = [(tuple(x.shape), x.stride(), x.dtype) for x in views.values()]
        pickers = operator.itemgetter(*sources), operator.itemgetter(*places)
        return Replay(is_like, state, launch, allocations, fixed, known[len(given) :], *pickers)


_context = Tensors().context


def _state(like: Tensor) -> tuple[Any, ...]:
    return _context(like), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()


def _is_aligned(addresses: Sequence[int]) -> bool:
    return not functools.reduce(operator.or_, addresses) & 15

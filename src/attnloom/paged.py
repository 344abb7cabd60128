"""Which sequence holds which pages."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from attnloom.arrays import AnyArray, dtype_name, library_of


class Step(NamedTuple):
    """The sequences of one `append`, in its order, as `paged_attention` takes them."""

    page_table: AnyArray
    kv_lengths: AnyArray
    q_lengths: AnyArray
    positions: AnyArray  # of each new token within its sequence
    slots: tuple[AnyArray, AnyArray]  # the page and the slot of each new token: `pool[step.slots] = new`


class _Sequence(NamedTuple):
    pages: tuple[int, ...] = ()
    length: int = 0


class PagedCache:
    """Hands out the pages of some pools to sequences, which may have any hashable names. It is not thread-safe.

    Args:
        pools: NumPy arrays or torch tensors of shape `[page, slot, ...]` that share one numbering of pages: keys and
            values, for one layer or for many, and any scales per token. They are changed in place, and may start
            uninitialised.
    """

    def __init__(self, *pools: AnyArray) -> None:
        if not pools:
            raise TypeError("PagedCache needs the arrays that hold its pages: PagedCache(k_pages, v_pages).")
        self._pools, self._library = pools, library_of(pools[0], "a pool")
        for number, pool in enumerate(pools):
            if library_of(pool, "a pool") is not self._library or self._library.name not in ("numpy", "torch"):
                raise TypeError(
                    "PagedCache writes in place, so its pools must all be NumPy arrays or all torch tensors."
                )
            if pool.ndim < 2 or pool.shape[:2] != pools[0].shape[:2] or not pool.shape[1]:
                raise ValueError(
                    f"Each pool must be [page, slot, ...], with the pages and slots of the first and at least one "
                    f"slot, but pool {number} has shape {tuple(pool.shape)} and the first {tuple(pools[0].shape)}."
                )
            if pool.device != pools[0].device:
                raise ValueError(f"Pool {number} is on {pool.device}, but the first is on {pools[0].device}. Move it.")
        self._page_size: int = pools[0].shape[1]
        self._free = list(reversed(range(pools[0].shape[0])))
        self._holders: Counter[int] = Counter()
        self._sequences: dict[Hashable, _Sequence] = {}

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def lengths(self) -> dict[Hashable, int]:
        """The number of tokens in each sequence."""
        return {name: sequence.length for name, sequence in self._sequences.items()}

    def append(self, counts: Mapping[Hashable, int], *new: AnyArray) -> Step:
        """Lengthen each named sequence by its count, which may be 0. A new name starts a sequence.

        `new` has an array `[token, ...]` for each pool, with the sequences' tokens end to end. Without it the slots are
        only reserved, so that each layer can fill its own when it runs.

        Raises:
            MemoryError: There are too few free pages. Like any other failure, it changes nothing.
        """
        if not isinstance(counts, Mapping):
            raise TypeError(f"append takes a dict from each sequence's name to its count, but was given {counts!r}.")
        counts = {name: _count(f"The count of {name!r}", count) for name, count in counts.items()}
        new = self._checked(new, sum(counts.values()))
        copying = self._copying(counts)
        needed = len(copying) + sum(self._growth(name, count) for name, count in counts.items())
        if needed > len(self._free):
            raise MemoryError(
                f"The cache is full: this append needs {needed} more pages, and {len(self._free)} are free. "
                "Nothing has changed. Free or truncate a sequence, or append fewer tokens."
            )
        # The books change only once every write has succeeded. Until then those go to slots that no sequence holds.
        taken, grown, copies = reversed(self._free), {}, []
        for name, count in counts.items():
            pages, length = self._sequences.get(name, _Sequence())
            if name in copying:
                copies.append((pages[-1], next(taken)))
                pages = (*pages[:-1], copies[-1][1])
            grown[name] = _Sequence((*pages, *itertools.islice(taken, self._growth(name, count))), length + count)
        step = self._step(list(grown.values()), list(counts.values()))
        for pool in self._pools:
            for shared, own in copies:
                pool[own] = pool[shared]
        for pool, values in zip(self._pools, new, strict=False):
            pool[step.slots] = values
        self._holders.update(self._free.pop() for _ in range(needed))
        self._holders.subtract(shared for shared, _ in copies)
        self._sequences |= grown
        return step

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Start `child` with the tokens of `parent`. They share every page until one of them must write to it."""
        if child in self._sequences:
            raise ValueError(f"There already is a sequence {child!r}. Free it, or choose another name.")
        self._sequences[child] = self._known(parent)
        self._holders.update(self._sequences[child].pages)

    def truncate(self, name: Hashable, length: int) -> None:
        """Keep the first `length` tokens, as after rejected speculation."""
        pages, held = self._known(name)
        if (length := _count("length", length)) > held:
            raise ValueError(f"Sequence {name!r} has {held} tokens, so it cannot be truncated to {length}.")
        kept = self._pages_for(length)
        self._sequences[name] = _Sequence(pages[:kept], length)
        for page in reversed(pages[kept:]):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)

    def free(self, name: Hashable) -> None:
        """Forget the sequence, and take back the pages that no other holds."""
        self.truncate(name, 0)
        del self._sequences[name]

    def _known(self, name: Hashable) -> _Sequence:
        if name not in self._sequences:
            raise ValueError(f"There is no sequence {name!r}. A sequence starts with append or fork.")
        return self._sequences[name]

    def _checked(self, new: tuple[AnyArray, ...], tokens: int) -> tuple[AnyArray, ...]:
        if len(new) not in (0, len(self._pools)):
            raise TypeError(f"append takes an array for each of the {len(self._pools)} pools, or none; not {len(new)}.")
        adopted = []
        for number, (pool, values) in enumerate(zip(self._pools, new, strict=False)):
            role = f"The array for pool {number}"
            library_of(values, role)
            if tuple(values.shape) != (shape := (tokens, *pool.shape[2:])):
                raise ValueError(f"{role} has shape {tuple(values.shape)}, but {tokens} new tokens need {shape}.")
            if (given := dtype_name(values.dtype)) != dtype_name(pool.dtype):
                raise TypeError(f"{role} is of {given}, but the pool is of {dtype_name(pool.dtype)}. Convert it.")
            adopted.append(self._library.detach(self._library.adopt(values, pool, role)))
        return tuple(adopted)

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)

    def _growth(self, name: Hashable, count: int) -> int:
        pages, length = self._sequences.get(name, _Sequence())
        return self._pages_for(length + count) - len(pages)

    def _copying(self, counts: Mapping[Hashable, int]) -> set[Hashable]:
        """The sequences that would write to a page that another holds. The last holder to write keeps the page."""
        copying, left = set(), Counter[int]()
        for name, count in counts.items():
            pages, length = self._sequences.get(name, _Sequence())
            if count and length % self._page_size and self._holders[pages[-1]] - left[pages[-1]] > 1:
                copying.add(name)
                left[pages[-1]] += 1
        return copying

    def _step(self, sequences: list[_Sequence], counts: list[int]) -> Step:
        # A power of two, so that the table's shape, which a compiler may be tied to, rarely changes.
        width = 1 << (max([1, *(len(pages) for pages, _ in sequences)]) - 1).bit_length()
        table = np.zeros((len(sequences), width), np.int32)
        for row, (pages, _) in zip(table, sequences, strict=True):
            row[: len(pages)] = pages
        kv_lengths = np.array([length for _, length in sequences], np.int32)
        q_lengths = np.array(counts, np.int32)
        requests = np.repeat(np.arange(len(sequences)), q_lengths)
        positions = np.arange(len(requests)) + (kv_lengths - q_lengths.cumsum())[requests]
        places = table[requests, positions // self._page_size].astype(np.int64), positions % self._page_size

        def moved(array: np.ndarray) -> AnyArray:
            return self._library.adopt(array, self._pools[0], "an index")

        slots = moved(places[0]), moved(places[1])
        return Step(moved(table), moved(kv_lengths), moved(q_lengths), moved(positions), slots)


def _count(role: str, value: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{role} must be an int, but is {value!r}.") from None
    if count < 0:
        raise ValueError(f"{role} must not be negative, but is {count}.")
    return count

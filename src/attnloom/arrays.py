"""The few array operations that the core needs, from whichever library an array belongs to."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

AnyArray: TypeAlias = Any  # a NumPy array, a torch tensor or a JAX array


class Library:
    """NumPy's operations. A front end overrides those that its framework spells differently.

    Dtypes are names. `like` is an array on the device where the result belongs.
    """

    name = "numpy"
    default_layout: str | None = "bhsd"
    xp: Any = np  # for functions that all the libraries spell alike
    is_differentiated = False  # whether the framework will differentiate the operations themselves

    @staticmethod
    def dtype(name: str) -> Any:
        if name.startswith(("bfloat", "float8")):
            importlib.import_module("ml_dtypes")  # it teaches NumPy these names, and can take half a second
        return np.dtype(name)

    def cast(self, array: AnyArray, dtype: str) -> AnyArray:
        return array.astype(self.dtype(dtype), copy=False)

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: AnyArray) -> AnyArray:
        return self.xp.full(shape, value, self.dtype(dtype))

    def arange(self, start: int, stop: int, like: AnyArray) -> AnyArray:
        return self.xp.arange(start, stop)

    def erf(self, array: AnyArray) -> AnyArray:
        return np.vectorize(math.erf, otypes=[array.dtype])(array)

    def matmul(self, a: AnyArray, b: AnyArray) -> AnyArray:
        """In the arrays' own precision."""
        return a @ b

    def take(self, array: AnyArray, index: tuple[AnyArray, ...]) -> AnyArray:
        """`array[index]`, for indices that are in bounds and broadcast against each other."""
        return array[index]

    def add_at(self, target: AnyArray, index: tuple[Any, ...], values: AnyArray) -> AnyArray:
        """`target[index] += values`, where repeated indices add up. May change `target`; use the result."""
        np.add.at(target, index, values)
        return target

    def rounded(self, array: AnyArray, dtype: str) -> AnyArray:
        """Floats as the nearest that a narrower dtype holds. The result may be of either dtype."""
        return self.cast(array, dtype)

    def fold(self, start: int, stop: int, step: Callable[[Any, AnyArray], AnyArray], total: AnyArray) -> AnyArray:
        """`total = step(number, total)` for each number in the range."""
        for number in range(start, stop):
            total = step(number, total)
        return total

    def add_product(self, target: AnyArray, a: AnyArray, b: AnyArray) -> AnyArray:
        """`target + a * b`. May change `target`; use the result."""
        return target + a * b

    def detach(self, array: AnyArray) -> AnyArray:
        """The same values, with no gradient."""
        return array

    def copy(self, array: AnyArray) -> AnyArray:
        return array.copy()

    def contiguous(self, array: AnyArray) -> AnyArray:
        return np.ascontiguousarray(array)

    def can_inspect(self, arrays: Sequence[AnyArray]) -> bool:
        """Whether `to_numpy` can have their values now."""
        return True

    def to_numpy(self, array: AnyArray) -> np.ndarray:
        return np.asarray(array)

    def seed(self, seed: Any, like: AnyArray) -> Any:
        """A `Traced` for a seed of the framework's own kind, or for its next random one if `seed` is None."""
        return None

    def is_staging(self) -> bool:
        """Whether a compiler is reading the Python code that runs now, so that a public function must `stage`."""
        return False

    def stage(self, function: Callable[..., Any], *values: Any) -> Any:
        """Have that compiler call the function later, with a value for each of its parameters in order."""
        raise NotImplementedError(f"{self.name} stages nothing")

    def adopt(self, array: AnyArray, like: AnyArray, role: str) -> AnyArray:
        """An array that a function captured, ready to be read beside `like`."""
        if not isinstance(array, np.ndarray):
            raise TypeError(
                f"{role} is a {library_of(array).name} array, but q is a {self.name} array. "
                "Convert it, or pass arrays of one kind."
            )
        return array


NUMPY = Library()
_FRAMEWORKS = {"numpy": "numpy", "torch": "torch", "jax": "jax", "jaxlib": "jax"}


def _library_for(kind: type) -> Library | None:
    """Plain functions stand before the caches, here and below, because torch.compile can replace only those."""
    return _find_library(kind)


@functools.lru_cache(maxsize=256)
def _find_library(kind: type) -> Library | None:
    for base in kind.__mro__:
        if framework := _FRAMEWORKS.get(base.__module__.partition(".")[0]):
            if not hasattr(kind, "shape") or issubclass(kind, np.generic):
                return None
            # Only a framework that has made an array is imported, and so `import attnloom` loads none.
            library: Library = importlib.import_module(f"attnloom.frontends.{framework}").FRONTEND
            return library
    return None


def is_array(value: object) -> bool:
    return _library_for(type(value)) is not None


def library_of(array: AnyArray, role: str = "the value") -> Library:
    library = _library_for(type(array))
    if library is None:
        raise TypeError(f"{role} must be a NumPy, torch or JAX array, but is a {type(array).__name__}.")
    return library


def dtype_name(dtype: Hashable) -> str:
    """The name of a dtype of any of the libraries, such as "bfloat16"."""
    return _find_name(dtype)


@functools.lru_cache(maxsize=256)
def _find_name(dtype: object) -> str:
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def dtype_of(array: AnyArray) -> str:
    """A function of its own, because torch.compile cannot ask a NumPy array for its dtype."""
    return _find_name(array.dtype)

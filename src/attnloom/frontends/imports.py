"""Runs code once another package has been imported, without importing it."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(package: str, module: str) -> None:
    """Import `module` now if `package` is loaded, and otherwise as soon as it is."""
    if sys.modules.get(package) is not None:
        _import(package, module)
    else:
        sys.meta_path.insert(0, _Watcher(package, module))


def _import(package: str, module: str) -> None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a release that we do not support must stay importable for those who do not need us
        warnings.warn(f"attnloom cannot work with the installed {package}: {error!r}", RuntimeWarning, stacklevel=2)


class _Watcher:
    """Lets the other finders find the package, and stands in for its loader until the package runs."""

    def __init__(self, package: str, module: str) -> None:
        self.package, self.module = package, module

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.package or name in sys.modules:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, original: Any, watcher: _Watcher) -> None:
        self._original, self._watcher = original, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._original
        self._original.exec_module(module)
        # A new list, since an import in another thread may be walking this one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self._watcher]
        _import(self._watcher.package, self._watcher.module)

"""Extending another package once the program imports it. Importing it for that would cost every program seconds."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, Callable[[ModuleType], None]] = {}


def when_imported(name: str, extend: Callable[[Any], None]) -> None:
    if sys.modules.get(name) is not None:
        extend(sys.modules[name])
    else:
        _waiting[name] = extend


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _ExtendingLoader(spec.loader)
                return spec
        return None


class _ExtendingLoader(Loader):
    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _waiting.pop(module.__name__)(module)


sys.meta_path.insert(0, _Finder())

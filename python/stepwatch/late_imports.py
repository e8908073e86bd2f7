"""Hooks a module that is slow to import, only in the jobs that import it anyway."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


def when_imported(name: str, hook: Hook) -> None:
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, hook))


class _Finder:
    def __init__(self, name: str, hook: Hook) -> None:
        self._name = name
        self._hook = hook

    def find_spec(self, name: str, path: Any, target: Any = None, /) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finds = (finder.find_spec for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (find(name, path, target) for find in finds)), None)
        # Other kinds of loader may be shared between modules.
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                self._hook(module)

            spec.loader.exec_module = execute_and_hook  # type: ignore[method-assign]
        return spec

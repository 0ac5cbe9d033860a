"""Lets threadpoolctl see and limit kernport's threads, whichever of the two is imported first."""

import sys
from importlib.machinery import ModuleSpec
from typing import Any

_MODULE = "threadpoolctl"


def _register(threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # Before 3.2, it knows only its own list.
        return
    from kernport.settings import MAX_THREADS, get_threads, set_threads

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "kernport"
        # It finds pools by their shared libraries. Ours has none, and NumPy's is always loaded.
        filename_prefixes = ("_multiarray_umath",)

        def get_num_threads(self) -> int:
            return get_threads()

        def set_num_threads(self, num_threads: int) -> None:
            set_threads(min(max(num_threads, 1), MAX_THREADS))

        def get_version(self) -> None:
            return None

    threadpoolctl.register(Controller)


class _ImportWatcher:
    """Registering at our first call would be too late for a limit that is set round that call."""

    def find_spec(self, name: str, *place: Any) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, *place) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                if module.__name__ == _MODULE:  # A loader may serve other modules too.
                    _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


if _MODULE in sys.modules:
    _register(sys.modules[_MODULE])
else:
    sys.meta_path.insert(0, _ImportWatcher())

"""Public names that load on first use."""

from collections.abc import Callable
from importlib import import_module

from sandbank_agent.extras import install_command


def lazy_names(
    package: str, modules: dict[str, str], extra: str | None = None
) -> Callable[[str], object]:
    """A `__getattr__` for `package`. `modules` says where each name is, relative to it."""

    def __getattr__(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            return getattr(import_module(modules[name], package), name)
        except ModuleNotFoundError as error:
            if extra is None:
                raise
            raise ImportError(
                f"{name} needs the extra `{extra}` ({error}): {install_command(extra)}"
            ) from error

    return __getattr__

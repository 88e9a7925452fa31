"""PyTorch's entry points. They lie outside the package, so that `import torch` does not load Covey's core."""

import contextlib
import sys
from typing import Any

NAME = "covey"


class _Plugins(dict[str, Any]):
    """Hides Covey from the one use that PyTorch makes of the plugins' names.

    Older releases give a group such as "cpu:gloo" no default backend once any plugin is listed. Installing Covey must
    not change programs that do not use it.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()


def _create(options: Any, backend_options: object) -> Any:
    from covey.torch import _creation

    return _creation.create(options, backend_options, sys._getframe(1).f_locals)


def register() -> None:
    """Makes the backend's name known to torch.distributed."""
    from torch.distributed import Backend

    if NAME.upper() in Backend._plugins:
        return
    if not _loads_on_demand(Backend):
        Backend._plugins = _Plugins(Backend._plugins)
    Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _loads_on_demand(backend: Any) -> bool:
    return hasattr(backend, "_ensure_backend_registered")


def autoload() -> None:
    """Runs in every `import torch`, which nothing here may break."""
    with contextlib.suppress(Exception):
        register()

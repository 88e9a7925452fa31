"""Where Covey's libnccl.so.2 is, and the environment in which a program takes it for NCCL."""

import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Mapping

from covey._errors import UnavailableError

_LIBRARIES = os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib")
_LAYER = "nccl/libnccl.so.2"
_REDIRECT = "nccl/libcovey_redirect.so"
_SPECIAL = re.compile(r"[ :;$]")  # the loader splits its lists at these, or expands what follows, and has no quoting


def path() -> str:
    return os.path.join(_LIBRARIES, _LAYER)


def _link_in(folder: str) -> str:
    link = os.path.join(folder, f"lib-{hashlib.sha256(os.fsencode(_LIBRARIES)).hexdigest()[:16]}")
    os.makedirs(folder, 0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(_LIBRARIES, link)
    if os.readlink(link) != _LIBRARIES:
        raise FileExistsError(link)
    return link


def _libraries_for_the_loader() -> str:
    """The link is to the core's folder, because the layer finds the core in the folder above its own."""
    if not _SPECIAL.search(_LIBRARIES):
        return _LIBRARIES
    for folder in os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), os.environ.get("XDG_RUNTIME_DIR"):
        if folder and os.path.isabs(folder) and not _SPECIAL.search(folder):
            with contextlib.suppress(OSError):
                return _link_in(os.path.join(folder, "covey"))
    raise UnavailableError(
        f"LD_PRELOAD cannot hold {path()!r}, which has a space, colon, semicolon or dollar sign, and there is nowhere "
        "to put a link to it; set XDG_CACHE_HOME to a writable folder whose path has none"
    )


def environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """Applying it twice changes nothing more."""
    libraries = _libraries_for_the_loader()
    layer, redirect = ours = [os.path.join(libraries, name) for name in (_LAYER, _REDIRECT)]
    for file in ours:
        if not os.path.isfile(file):  # the loader would go on without it, and the program would run on NCCL
            raise UnavailableError(f"{file} is missing; install Covey again")
    # Others stay first, as a sanitizer must. Another NCCL, or another Covey's layer, goes.
    replaced = ("libnccl.so", os.path.basename(redirect))
    preloaded = re.findall(r"[^ :]+", inherited.get("LD_PRELOAD", ""))
    kept = [entry for entry in preloaded if not os.path.basename(entry).startswith(replaced)]
    folder, searched = os.path.dirname(layer), inherited.get("LD_LIBRARY_PATH", "")
    others = [entry for entry in searched.split(":") if entry != folder] if searched else []
    return {
        **inherited,
        "LD_PRELOAD": ":".join([*kept, *ours]),
        "LD_LIBRARY_PATH": ":".join([folder, *others]),
        "VLLM_NCCL_SO_PATH": layer,
        "SGLANG_NCCL_SO_PATH": layer,
    }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def with_torchrun_variables(environments: list[dict[str, str]]) -> list[dict[str, str]]:
    """A program that was written for NCCL knows nothing of COVEY_RANK."""
    size = str(len(environments))
    common = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
    common["MASTER_PORT"] = str(_free_port())
    # With this, left by a torchrun further out, rank 0 would expect that one's agent to serve the store.
    outer = "TORCHELASTIC_USE_AGENT_STORE"
    return [
        {name: value for name, value in each.items() if name != outer}
        | common
        | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        for rank, each in enumerate(environments)
    ]

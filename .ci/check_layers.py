"""Checks that includes point downward: in libcore, from the bindings to it, and from kernels to the device library."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath

HEIGHTS = {
    "include": 0,
    "base": 1,
    "cpu": 2,
    "cuda": 2,
    "bootstrap": 3,
    "transport": 4,
    "comm": 5,
    "collective": 6,
    "model": 7,
    "api": 8,
}
SUFFIXES = {".c", ".h", ".cu", ".cuh", ".pyx", ".pxd", ".pxi"}
INCLUDE = re.compile(r'\s*(?:#\s*include|cdef extern from)\s*["<]([^">]+)')


def fault_in_core(layer: str, included: PurePath) -> str | None:
    *folders, name = (part for part in included.parts if part != "libcore")
    if not folders or folders[0] == layer:
        return None
    if folders[0] == "..":
        return "write the path from libcore/"
    if folders[0] == "bindings" or (folders[0] == "kernels" and not name.endswith("_arguments.h")):
        return "the core includes no binding, and of a kernel only its *_arguments.h"
    if HEIGHTS.get(folders[0], -1) >= HEIGHTS[layer]:
        return f"{folders[0]}/ is not below {layer}/"
    return None


def fault_of(root: Path, path: PurePath, included: PurePath) -> str | None:
    top, folder = path.parts[:2]
    if top == "libcore":
        return fault_in_core(folder, included)
    if folder == "ir":
        return "kernels/ is not below the device library" if (root / "kernels" / included.name).exists() else None
    if included.parent.name in HEIGHTS.keys() - {"include"}:
        return "a binding includes only the core's public headers"
    return None


def faults_of(root: Path, path: PurePath) -> Iterator[str]:
    if path.parts[0] == "libcore" and path.parts[1] not in HEIGHTS:
        yield f"{path}: {path.parts[1]}/ is not a layer; give it a height in {Path(__file__).name}"
        return
    for number, line in enumerate((root / path).read_text().splitlines(), 1):
        if (match := INCLUDE.match(line)) and (fault := fault_of(root, path, PurePath(match[1]))):
            yield f"{path}:{number}: {fault}"


def main() -> None:
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1]
    folders = "libcore", "bindings/ir", "bindings/nccl", "bindings/python"
    found = (path for folder in folders for path in (root / folder).rglob("*") if path.suffix in SUFFIXES)
    paths = sorted(path.relative_to(root) for path in found)
    faults = [fault for path in paths for fault in faults_of(root, path)]
    if faults or not paths:
        sys.exit("\n".join(faults) or f"{root} holds no sources")
    print(f"The includes of {len(paths)} files point downward")


if __name__ == "__main__":
    main()

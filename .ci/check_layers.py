"""Checks that a folder of libcore includes only from itself and the folders below it."""

import re
import sys
from pathlib import Path

CORE = Path(__file__).resolve().parents[1] / "libcore"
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
INCLUDE = re.compile(r'\s*#\s*include\s*["<](?:libcore/)?([^/">]+)/')


def faults_of(path: Path) -> list[str]:
    folder = path.relative_to(CORE).parts[0]
    if folder not in HEIGHTS:
        return [f"{path}: {folder}/ is not a layer; give it a height in {Path(__file__).name}"]
    faults = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        match = INCLUDE.match(line)
        if not match or match[1] == folder:
            continue
        if match[1] == "..":
            faults.append(f"{path}:{number}: write the path from libcore/")
        elif HEIGHTS.get(match[1], -1) >= HEIGHTS[folder]:
            faults.append(f"{path}:{number}: {match[1]}/ is not below {folder}/")
    return faults


def main() -> None:
    paths = sorted(CORE.rglob("*.[ch]"))
    faults = [fault for path in paths for fault in faults_of(path)]
    if faults or not paths:
        sys.exit("\n".join(faults) or f"{CORE} holds no C files")
    print(f"The includes of {len(paths)} files point downward")


if __name__ == "__main__":
    main()

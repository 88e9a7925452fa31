"""Checks that llms.txt is what the README and the manual give: a summary, the limits, and a line for each page."""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INDEX = ROOT / "llms.txt"
FENCE = re.compile(r"^```(\w*)\n.*?^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\[([^]]+)\]\(([^)#]*)[^)]*\)")
HEADERS = {
    "libcore/include/covey.h": "The C interface",
    "libcore/include/covey_models.h": "The calls for models, in C",
    "bindings/ir/covey_device.h": "The interface for GPU code",
}


def section_of(page: str, heading: str) -> str:
    return page.split(f"\n## {heading}\n")[1].split("\n## ")[0].strip()


def opening_of(page: str) -> str:
    return " ".join(page.split("\n\n")[1].split())


def entry_of(path: str) -> str:
    """A page's title, and its sections or else its first paragraph."""
    page = FENCE.sub("", (ROOT / path).read_text())
    title, *sections = re.findall(r"^##? (.*)", page, re.MULTILINE)
    notes = LINK.sub(r"\1", "; ".join(sections) or opening_of(page))
    return f"- [{title}]({path}): {notes}"


def pages_of(readme: str) -> list[str]:
    """In the order of its table."""
    linked = [target for _, target in LINK.findall(section_of(readme, "Documentation"))]
    pages = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/*.md")}
    if missing := sorted(pages - set(linked)):
        sys.exit(f"Add these to the README's table of pages: {', '.join(missing)}")
    return sorted(pages, key=linked.index)


def index_of(readme: str) -> str:
    parts = [
        "# Covey",
        f"> {opening_of(readme)}",
        *(block[0] for block in FENCE.finditer(readme) if block[1] in ("sh", "python")),
        "Features:",
        section_of(readme, "Features"),
        "Limits:",
        section_of(readme, "Limits"),
        "## Manual",
        "\n".join(map(entry_of, pages_of(readme))),
        "## Reference",
        "\n".join(f"- [{Path(path).name}]({path}): {topic}" for path, topic in HEADERS.items()),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="write it anew")
    arguments = parser.parse_args()

    index = index_of((ROOT / "README.md").read_text())
    if arguments.update:
        INDEX.write_text(index)
    if INDEX.read_text() != index:
        sys.exit("llms.txt is out of date; run python3 .ci/check_llms.py --update")
    print("llms.txt matches the manual")


if __name__ == "__main__":
    main()

"""The pages of the manual, and their code blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"^(?:#|//|/\*) (\w+\.(?:py|c))\b", re.MULTILINE)


@dataclass
class Block:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        """A block whose opening comment starts with a file's name is that file, for its page's shell blocks."""
        if self.language == "cmake":
            return "CMakeLists.txt"
        match = FILE_NAME.search("\n".join(self.text.splitlines()[:2]))
        return match[1] if match and self.language != "sh" else None


def blocks_of(page):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, match.start()) + 1, match[2], re.sub(f"(?m)^{match[1]}", "", match[3]))
        for match in FENCE.finditer(text)
    ]


def blocks_in(language):
    return [block for page in PAGES for block in blocks_of(page) if block.language == language]

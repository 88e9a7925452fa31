"""Sets of ranks as people write them."""

import operator
import re
from collections.abc import Iterable

from covey._trace import wording

Ranks = int | str | Iterable[int] | None


def named(ranks: Iterable[int]) -> str:
    return wording.ranks(map(str, sorted(ranks)))


def _spelled(text: str, size: int) -> Iterable[int]:
    for word in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", word)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"ranks is {text!r}, but must be like '0' or '0-2,5'")
        first, last = int(match[1]), int(match[2] or match[1])
        yield from range(first, last + 1) if last < size else [last]


def chosen(ranks: Ranks, size: int) -> list[int]:
    """None is all of them."""
    if ranks is None:
        return list(range(size))
    given = _spelled(ranks, size) if isinstance(ranks, str) else ranks if isinstance(ranks, Iterable) else [ranks]
    try:
        found = list(dict.fromkeys(map(operator.index, given)))
    except TypeError:
        raise TypeError(f"ranks must be a rank or a list of ranks, not {ranks!r}") from None
    if not found:
        raise ValueError("ranks is empty; leave it out for all of them")
    if outside := [rank for rank in found if not 0 <= rank < size]:
        raise ValueError(f"there is no rank {outside[0]}: the pool has {named(range(size))}")
    return found

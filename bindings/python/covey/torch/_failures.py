"""Covey's failures as PyTorch's, with the ranks that the script knows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from covey._errors import Error

_MOST_LISTED = 16


def _listed(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MOST_LISTED} more" if len(ranks) > _MOST_LISTED else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:_MOST_LISTED]))}{more}"


@dataclass(frozen=True)
class Roster:
    """Who a group's ranks are."""

    name: str
    rank: int
    global_ranks: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.global_ranks)

    def translate(self, error: Error) -> Exception:
        """A DistBackendError, whose `ranks` are the global ranks at fault."""
        ranks = [self.global_ranks[rank] for rank in error.ranks if 0 <= rank < self.size]
        text = f'Covey\'s process group "{self.name}" failed'
        if ranks:
            text += f", with global {_listed(ranks)} at fault"
        if self.global_ranks != tuple(range(self.size)):
            text += f" (what follows counts the group's ranks from 0; they are global {_listed(self.global_ranks)})"
        failure: Exception = dist.DistBackendError(f"{text}: {error}")
        failure.__dict__["ranks"] = ranks
        failure.__cause__ = error
        return failure

"""What dispatch returns."""

from typing import Any, NamedTuple


class Routing(NamedTuple):
    """What combine needs to send rows back. Its arrays must stay as they are until then."""

    experts: Any  # as dispatch was given them
    rows: Any  # int32, [ranks, max_tokens, top_k]: the row that each rank's each choice has on this rank, or -1
    expert_count: int


class Dispatched(NamedTuple):
    """The tokens of this rank's experts."""

    tokens: Any  # [capacity, hidden]: packed by expert, then by the token's rank, then in that rank's order
    counts: Any  # int32: how many rows each of this rank's experts has
    routing: Routing
    scales: Any = None  # of the rows, if the tokens had any


Routing.__module__ = Dispatched.__module__ = "covey"

"""Finds each row's best token when the vocabulary is split among the ranks.  python arg_max.py [--gpu] [--ranks 2 4]

An element is a struct of a score and its token. The op keeps the better of two, so one all-reduce finds both.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import covey

ROWS, TOKENS_PER_RANK = 1000, 50
CANDIDATE = np.dtype([("score", np.float32), ("token", np.int32)])

# Ranks are combined in order, so on a tie `a` has the lower token.
SOURCE = """
struct candidate { float score; int token; };
candidate combine(candidate a, candidate b) { return b.score > a.score ? b : a; }
"""


def better(a: NDArray[np.void], b: NDArray[np.void]) -> NDArray[np.void]:
    return np.where(b["score"] > a["score"], b, a)


ARG_MAX = covey.Op(SOURCE, host=better, name="arg_max")


def work(comm: covey.Communicator, on_gpu: bool) -> None:
    scores = np.random.default_rng(0).normal(size=(ROWS, comm.size * TOKENS_PER_RANK)).round(1).astype(np.float32)
    first = comm.rank * TOKENS_PER_RANK
    mine = scores[:, first : first + TOKENS_PER_RANK]
    best = np.empty(ROWS, CANDIDATE)
    best["score"], best["token"] = mine.max(1), mine.argmax(1) + first

    if on_gpu:
        stream = covey.Stream(comm.device)
        packed = covey.zeros(ROWS, np.uint64, comm.device)  # any type of the struct's size can carry it
        packed.copy_from(best.view(np.uint64), stream)
        comm.all_reduce(packed, op=ARG_MAX, stream=stream)
        comm.synchronize()
        best = packed.to_numpy(stream).view(CANDIDATE)
    else:
        comm.all_reduce(best, op=ARG_MAX)

    assert (best["token"] == scores.argmax(1)).all() and (best["score"] == scores.max(1)).all()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4])
    options = parser.parse_args()
    for ranks in options.ranks:
        covey.spawn(work, ranks, args=(options.gpu,), threads=True, device="cuda" if options.gpu else None)
        print(f"{ranks} ranks found the best of {ranks * TOKENS_PER_RANK} tokens in {ROWS} rows")

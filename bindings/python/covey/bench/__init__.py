"""Benchmarks: `covey bench` is `main`, and `python -m covey.bench.compare` times Covey beside NCCL and Open MPI."""

from covey.bench.command import main

__all__ = ["main"]

"""Runs NVIDIA's nccl-tests on Covey's libnccl.so.2, and on NCCL. See docs/nccl-benchmarks.md."""

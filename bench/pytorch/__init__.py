"""Times the PyTorch backend beside NCCL and Gloo. See docs/pytorch-benchmarks.md."""

"""Runs one test body on ranks in host memory, on the GPU simulator, or on a GPU. See docs/testing.md."""

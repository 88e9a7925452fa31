"""Times the collectives for models beside what they replace. See docs/model-benchmarks.md."""

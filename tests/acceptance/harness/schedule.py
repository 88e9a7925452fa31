"""The order in which xdist deals out the files of GPU tests. By itself it starts those with few tests last."""

import collections

LONGEST = [
    "test_property_sizes.py",
    "test_property_placements.py",
    "test_cluster_gpu.py",
    "test_property.py",
    "test_rust_gpu.py",
    "test_code_runs.py",
    "test_python_gpu.py",
    "test_torch_examples.py",
]


def sort(items):
    """The other acceptance tests come last and together: they are short, and pass their ranks from file to file."""
    counts = collections.Counter(item.path for item in items)

    def place(path):
        if path.name in LONGEST:
            return 0, LONGEST.index(path.name), path
        return (2, -counts[path], path) if path.parent.name == "acceptance" else (1, 0, path)

    items.sort(key=lambda item: place(item.path))

import functools
import os
import signal
import subprocess
import sys

import pytest
from harness import card, schedule

# No test listens on a real network, unless it is in a namespace of its own and says so.
os.environ["COVEY_INTERFACE"] = "lo"
# None reads the settings files of this host or user.
os.environ["COVEY_CONFIG_FILE"] = os.devnull
# JAX would take three quarters of a GPU, even in a test that is meant for the CPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# A shell starts a background job with this ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    # Asked in another process, so that this one has not initialised CUDA when a test forks it.
    probe = "import covey, sys; sys.exit(covey.gpu_count() == 0)"
    return subprocess.run([sys.executable, "-c", probe], timeout=100).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


def is_for_the_gpu(config):
    return config.option.markexpr.startswith("gpu")


def pytest_configure(config):
    if is_for_the_gpu(config):
        config.option.loadscopereorder = False


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if is_for_the_gpu(config):
        schedule.sort(items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test that finds the card full is seldom the one that has filled it."""
    report = yield
    has_failed = report.failed and item.get_closest_marker("gpu")
    if has_failed and ("out of memory" in report.longreprtext or card.is_nearly_full()):
        report.sections.append(("GPU memory", card.report()))
    return report

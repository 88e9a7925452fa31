import subprocess
import sys
import textwrap

import pytest

import covey


@pytest.fixture
def alone():
    with covey.create_all(1, timeout=20)[0] as comm:
        yield comm


@pytest.fixture
def pair():
    first, second = covey.create_all(2, timeout=20)
    with first, second:
        yield first, second


@pytest.fixture
def on_ranks():
    return lambda size, work: covey.spawn(work, size, threads=True, timeout=30)


@pytest.fixture
def script(tmp_path):
    """Saves a program, and gives the command that runs it."""

    def save(text):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(text))
        return [sys.executable, str(path)]

    return save


@pytest.fixture
def start():
    """Starts a command with piped output, and kills it if the test leaves it running."""
    started = []

    def run(command, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        started.append(subprocess.Popen(command, text=True, **options))
        return started[-1]

    yield run
    for process in started:
        with process:
            process.kill()

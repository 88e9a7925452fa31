"""The notebooks in examples/ run from top to bottom in a real kernel, and show what their text says."""

import importlib.util
import json
from pathlib import Path

import pytest
from harness.pool import simulator_environment
from kernel_driver import Outputs, client_of, needs_jupyter

FOLDER = Path(__file__).resolve().parents[2] / "examples/notebooks"

pytestmark = [
    pytest.mark.timeout(400),
    needs_jupyter,
    pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="needs matplotlib"),
]


def outputs_of(name, environment=None):
    import nbformat

    notebook = nbformat.read(FOLDER / name, 4)
    with client_of(notebook, environment) as client:
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
            outputs = Outputs(cell.get("outputs", ()))
            assert all(each.output_type != "error" for each in outputs), outputs.traceback
    return Outputs(output for cell in notebook.cells for output in cell.get("outputs", ()))


def test_they_are_stored_without_outputs():
    cells = [cell for path in FOLDER.glob("*.ipynb") for cell in json.loads(path.read_text())["cells"]]
    assert len(cells) > 20
    assert [cell for cell in cells if cell.get("outputs") or cell.get("execution_count")] == []


def test_the_tour():
    outputs = outputs_of("tour.ipynb")
    printed = outputs.stream("stdout")
    assert "[ranks 1-3] not the root\n" in printed
    assert "[ranks 0-3] array([10., 10., 10., 10.], dtype=float32)\n" in printed
    assert "[rank 1] [10 11 12 13] -> [ 1 11 21 31]\n" in printed
    assert "disagrees" in printed
    assert "comm is a new communicator" in outputs.stream("stderr")
    assert len(outputs.shown("image/png")) == 2
    communicator, window, report = outputs.shown("text/html")
    assert communicator.count("<tr>") == window.count("<tr>") == 5
    assert "0 0 0 103" in window
    assert "<iframe" in report
    assert "120 calls by 4 ranks" in report


@pytest.mark.parametrize("gpu", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_write_your_own_collective(gpu):
    outputs = outputs_of("own_collective.ipynb", simulator_environment() if gpu == "simulated" else None)
    printed = outputs.stream("stdout")
    assert "[ranks 0-2] the same bits as comm.all_reduce\n" in printed
    assert "covey_device_window_peer" in printed
    assert "make these again: window" in outputs.stream("stderr")
    assert len(outputs.shown("image/png")) == 1
    assert outputs.shown("text/plain")[-1].count("my_all_reduce") == 3

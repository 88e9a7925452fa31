"""The arithmetic between measured times and the published tables."""

import json

import pytest

from covey.bench import compare, figures, markdown, mps, options, plan
from covey.bench.results import (
    BenchError,
    Cell,
    Creation,
    Machine,
    Results,
    Run,
    Timing,
    bus_factor,
    load,
    merge,
    save,
)

LARGE = Cell("all_gather", "float32", 256 << 20, "graph", "window")
SMALL = LARGE._replace(bytes=128)
COPY = LARGE._replace(collective="copy", buffers="plain")


def run(library, setting, times, correct=True):
    timings = [Timing(cell, cell.bytes, time, time, time, 1, 3, correct) for cell, time in times.items()]
    return Run("gpu", library, setting, "gpu", 4, version="1", timings=timings)


def on_gpu(*runs, gpu="GPU", gpus=1):
    return Results(Machine("CPU", list(range(16)), gpu, gpus), "today", list(runs))


def target(results, start):
    return next(target for target in figures.targets(results) if target.name.startswith(start))


@pytest.mark.parametrize(
    ("collective", "factor"),
    [("all_reduce", 1.5), ("all_gather", 0.75), ("reduce_scatter", 0.75), ("all_to_all", 0.75), ("gather", 0.75),
     ("scatter", 0.75), ("broadcast", 1), ("reduce", 1), ("send_recv", 1)],
)  # fmt: skip
def test_bus_bandwidth_on_four_ranks(collective, factor):
    assert bus_factor(collective, 4) == factor


def test_sizes_take_units_and_ranges():
    assert options.sizes("1.5 KiB, 128,,64k..256K") == [128, 1536, 65536, 131072, 262144]


def test_the_ratio_is_a_geometric_mean_against_the_faster_setting_of_each_cell():
    results = on_gpu(
        run("covey", plan.DEFAULT, {SMALL: 1, LARGE: 10, COPY: 3}),
        run("covey", plan.BUDGETED, {SMALL: 0.5, LARGE: 60}),
        run("nccl", plan.BUDGETED, {SMALL: 8, LARGE: 30}),
        run("nccl", plan.WIDE, {SMALL: 9, LARGE: 5}),
    )
    assert target(results, "NCCL, windows")[2:] == ("2.00x (0.50 to 8.00; only 2 of 180 cells)", True)
    assert figures.ratios(figures.pairs(results, "blocks").values()) == [16, 0.5]
    limit = target(results, "Copy limit")
    assert limit.measured.startswith("75.0%") and limit.met is False  # (4 + 1) / 2 copies of 3 s, in 10 s
    assert target(results, "NCCL, plain").met is None


def test_a_wrong_result_is_no_time():
    results = on_gpu(run("covey", plan.DEFAULT, {SMALL: 1}, correct=False), run("nccl", plan.WIDE, {SMALL: 9}))
    assert target(results, "NCCL, windows").met is None


def test_a_limit_is_judged_by_the_worst_number_of_ranks():
    runs = [Run("creation", "covey", "warm", "gpu", n, creation=Creation(1, n * 10 << 20, 0, True)) for n in (2, 8)]
    assert target(on_gpu(*runs), "GPU memory a rank, comm")[2:] == ("20.0 MiB (x2), 80.0 MiB (x8)", False)


def test_a_later_file_replaces_only_the_cells_that_it_measured(tmp_path):
    earlier, later = on_gpu(run("covey", "default", {SMALL: 1, LARGE: 2})), on_gpu(run("covey", "default", {SMALL: 5}))
    save(earlier, tmp_path / "a.json")
    assert load(tmp_path / "a.json") == earlier
    assert figures.best_seconds(merge([earlier, later]), "gpu", "covey") == {(4, SMALL): 5, (4, LARGE): 2}
    with pytest.raises(BenchError, match="different GPUs"):
        merge([earlier, on_gpu(run("nccl", plan.WIDE, {SMALL: 1}), gpu="another")])


@pytest.mark.parametrize("text", ["", "[]", "{}", json.dumps({"format": "covey-bench", "version": 2})])
def test_a_file_of_another_format_is_refused_by_name(text, tmp_path, capsys):
    path = tmp_path / "other.json"
    path.write_text(text)
    assert compare.main(["--render", str(path)]) == 2
    assert str(path) in capsys.readouterr().err


def test_odd_names_stay_text_in_markdown():
    results = on_gpu(run("covey", "A=x|y", {SMALL: 1}), gpu="<script>\n# *big*")
    text = markdown.render(results)
    assert r"\<script\> # \*big\*" in text and r"| A=x\|y |" in text


def test_nccl_gets_both_settings_and_every_cell_that_covey_gets(tmp_path, monkeypatch):
    monkeypatch.setattr(mps, "is_installed", lambda: True)
    steps = plan.Plan(on_gpu().machine, tmp_path, ["gpu"], list(plan.LIBRARIES), ranks=[4]).steps()
    covey, wide, budgeted = steps
    assert all(step.use_mps for step in steps)
    assert wide.cells == budgeted.cells == [cell for cell in covey.cells if cell.collective != "copy"]
    assert len(wide.cells) == 200
    assert (wide.run.environment["NCCL_MAX_CTAS"], wide.run.environment["NCCL_SYM_CTAS"]) == ("32", "32")
    assert budgeted.run.environment["NCCL_MAX_CTAS"] == "16"


def test_ranks_with_a_gpu_each_use_no_mps_and_leave_nccl_its_defaults(tmp_path):
    _, wide, _ = plan.Plan(on_gpu(gpus=4).machine, tmp_path, ["gpu"], list(plan.LIBRARIES), ranks=[4]).steps()
    assert not wide.use_mps and "NCCL_MAX_CTAS" not in wide.run.environment


def test_a_custom_op_misses_its_target_by_its_worst_cell():
    small, large = (cell._replace(collective="all_reduce") for cell in (SMALL, LARGE))
    added = {small._replace(collective="custom_add"): 0.5, large._replace(collective="custom_add"): 11}
    measured = run("covey", plan.DEFAULT, {small: 1, large: 10} | added)
    measured.part = "own code"
    found = target(on_gpu(measured), "A custom op")
    assert found.met is False and found.measured.startswith("1.100x at worst (x4 float32 256 MiB graph window)")
    assert "| x4 window float32 graph | 500000 / 1000000 | 11000000 / 10000000 |" in markdown.render(on_gpu(measured))


@pytest.mark.parametrize("parts", [["one_shot"], ["gpu", "one_shot"]])
def test_the_one_shot_kernel_meets_nccl_at_both_settings_in_every_cell(parts, tmp_path):
    results = on_gpu(gpus=8)
    for step in plan.Plan(results.machine, tmp_path, parts, list(plan.LIBRARIES)).steps():
        seconds = {plan.DEFAULT: 1, plan.WIDE: 4, plan.BUDGETED: 2}[step.run.setting]
        step.run.timings = run("", "", dict.fromkeys(step.cells, seconds)).timings
        results.runs.append(step.run)
    found = target(results, "One-shot all-reduce, linked, of NCCL")
    assert found.met and found.measured.endswith("mean 0.500x; 0 over, of 18 cells")

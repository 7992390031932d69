"""What benches/run makes of its harnesses' output. Nothing is timed."""

import importlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def benches(monkeypatch, tmp_path):
    """Its modules, which publish to a copy of the manual."""
    monkeypatch.syspath_prepend(ROOT / "benches")
    names = "compare", "figures", "gpu", "host", "publish", "results", "targets"
    modules = SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in ("PAGE", "README"):
        monkeypatch.setattr(modules.publish, name, Path(shutil.copy(getattr(modules.publish, name), tmp_path)))
    monkeypatch.setattr(modules.publish, "FIGURES", tmp_path / "figures")
    return modules


def test_the_manual_has_a_place_for_every_part_and_target(benches):
    page = benches.publish.PAGE.read_text()
    for part in benches.compare.PARTS:
        assert page.count(f"<!-- {part} -->\n") == page.count(f"<!-- /{part} -->") == 1
    for target in benches.targets.TARGETS:
        assert page.count(f"\n| {target.case} | {target.aim} | ") == 1


def test_the_manual_shows_the_results_that_are_kept(benches):
    kept = {path.stem: benches.results.Result.load(path) for path in (ROOT / "docs" / "figures").glob("*.json")}
    before = benches.publish.PAGE.read_text(), benches.publish.README.read_text()
    benches.publish.publish(kept)
    assert kept
    assert (benches.publish.PAGE.read_text(), benches.publish.README.read_text()) == before


def test_nccl_gets_its_best_run_at_each_size_and_a_stalled_one_keeps_its_figures(benches, monkeypatch):
    def run_harness(library, flags, variables):
        costs = "setup_ms=20 rank_mib=50 copy_gbps=2000 launch_us=3\n"
        if library.name == "ours":
            lines = "bytes=1024 eager_us=10 graph_us=5\nbytes=268435456 eager_us=600 graph_us=600 blocks=66"
            return benches.figures.Figures.parse(costs + lines), ""
        if "NCCL_MIN_CTAS" in variables:
            return benches.figures.Figures.parse(
                costs + "bytes=1024 eager_us=9 graph_us=10\nbytes=268435456"
            ), "stalled"
        lines = "NCCL INFO a=b\nbytes=1024 eager_us=40 graph_us=40\nbytes=268435456 eager_us=5400 graph_us=1200"
        return benches.figures.Figures.parse(costs + lines), ""

    monkeypatch.setattr(benches.gpu, "run_harness", run_harness)
    monkeypatch.setattr(benches.gpu, "prepare", lambda plan, result: result.facts.update(copy_gbps=2000))
    plan = benches.host.Plan(SimpleNamespace(library=Path("ours"), nccl=Path("theirs")), True, 3, [], [2], [])
    results = {part: benches.results.Result(part, "a GPU", "a command") for part in ("gpu_windows", "gpu_processes")}
    for part, result in results.items():
        benches.compare.PARTS[part](plan, result)
    benches.publish.publish(results)

    page = benches.publish.PAGE.read_text()
    assert "windows, eager | 2x NCCL, never behind | 2: 2.85x, least 0.90x at 1K | **no** |" in page
    assert "windows, in graphs | 1.5x NCCL, never behind | 2: 2.00x, least 2.00x at 1K | yes |" in page
    assert "| 88% of the bound | 2: 89% | yes |" in page
    assert "\n| 1K | 10.0 | **0.90** | 2.00 |\n" in page
    assert page.count("| An ideal library's eager mean | 5.49 |") == 1
    assert "NCCL failed with 2 threads and 64 blocks: stalled." in page
    assert benches.results.Result.load(benches.publish.FIGURES / "gpu_windows.json") == results["gpu_windows"]
    assert (benches.publish.FIGURES / "gpu_windows.svg").read_text().count("stroke-width") == 2


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        (9000, ("9.0 ms against 10.0", True)),
        (9900, ("9.9 ms against 10.0, a tie", False)),
        (11000, ("11.0 ms against 10.0", False)),
    ],
)
def test_a_tie_in_exposed_time_is_no_win(benches, ours, verdict):
    result = benches.results.Result("ddp", "", "", series={"Gloo": [benches.results.Point(1, ours, 10000, "Gloo")]})
    assert benches.targets.exposed(result) == [verdict]

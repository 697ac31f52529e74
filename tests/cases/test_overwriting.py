"""No command writes over what it reads, over a run's data or over a run's own files."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tpuexp.cli.main import main

from commands import QUICK, rows_of, tpuexp, write
from made_tables import save_table, table
from samples import photo, save

ROWS = [{"id": f"r{n}", "x": n / 7, "y": "high" if n > 20 else "low"} for n in range(40)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overwriting")
    save_table(folder / "data/part-1.csv", ROWS)
    held_out = f"problem.test_path={save_table(folder / 'held/rows-1.csv', ROWS).parent}/rows-*.csv"
    tpuexp(*table(folder / "data", "y"), held_out, *QUICK, f"out={folder}/run").succeeded()
    return folder


@pytest.fixture
def run(shared):
    """A copy of the run, with links to the folders of its data."""
    for name in ("data", "held"):
        Path(name).symlink_to(shared / name)
    save_table("new/mine.csv", ROWS)
    return shutil.copytree(shared / "run", "run")


def contents():
    walked = os.walk(".", followlinks=True)
    return {
        f"{at}/{name}": Path(at, name).read_bytes() for at, _, names in walked for name in names
    }


def refused_and_harmless(*command):
    before = contents()
    ended = tpuexp(*command).refused()
    assert contents() == before
    return ended.err


@pytest.mark.parametrize(
    ("data", "output"),
    [
        ("new/mine.csv", "new/mine.csv"),
        ("new/mine.csv", "run/../new/./mine.csv"),
        ("new/mine.csv", "soft.csv"),
        ("soft.csv", "new/mine.csv"),
        ("new/mine.csv", "hard.csv"),
        ("new", "new/mine.csv"),
        ("new", "hard.csv"),
        ("n*/m[a-z]ne.cs?", "new/mine.csv"),
        ("file://{here}/new/mine.csv", "new/mine.csv"),
        ("new/mine.csv", "data/part-1.csv"),
        ("validation", "held/rows-1.csv"),
    ],
)
def test_predictions_never_replace_the_input_or_the_runs_data(run, data, output):
    Path("soft.csv").symlink_to("new/mine.csv")
    Path("hard.csv").hardlink_to("new/mine.csv")
    command = "predict", run, data.format(here=Path.cwd()), "-o", output
    assert "would overwrite" in refused_and_harmless(*command)


def test_nothing_is_added_to_the_runs_data(run):
    for command in (
        ("predict", run, "-o", "data/predictions.csv"),
        ("predict", run, "-o", "held/rows-2.csv"),
        ("export", run, "--format", "savedmodel", "-o", "data/model"),
        ("report", run, "-o", "data/report.html"),
        ("compress", run, "--method", "prune", "-o", "data/small"),
        (*table("data", "y"), *QUICK, "out=data/run"),
        (*table("new/*.csv", "y"), *QUICK, "seed=1,2", "-m", "out=new"),
    ):
        assert "would become part of" in refused_and_harmless(*command)


def test_the_files_of_any_run_or_sweep_are_kept(run):
    write("sweep/manifest.json", '{"format": 1, "kind": "sweep"}')
    write("sweep/trials.csv", "number,state\n")
    Path("linked.csv").hardlink_to("run/metrics.jsonl")
    for command in (
        ("predict", run, "-o", "sweep/trials.csv"),
        ("predict", run, "-o", "linked.csv"),
        ("export", run, "--format", "litert", "-o", "run/compression"),
        ("report", run, "-o", "run/checkpoints/report.html"),
        ("compress", run, "--method", "prune", "-o", "sweep/trials/3"),
        (*QUICK, "out=run/checkpoints"),
    ):
        assert "own files" in refused_and_harmless(*command)


def test_a_photo_without_a_suffix_is_kept(run):
    save("photos/0a1b2c", photo("red"))
    refused_and_harmless("predict", run, "-o", "photos/0a1b2c")


def test_an_export_does_not_replace_a_folder_that_holds_its_run(run):
    fields = "export", "quantize", "inputs", "outputs", "problem", "features", "validation"
    described = "".join(f'"{key}": null, ' for key in fields)
    write("model/assets.extra/tpuexp.json", f'{{{described}"plugins": [], "format": 1}}')
    shutil.move(run, "model/run")
    refused_and_harmless("export", "model/run", "--format", "savedmodel", "-o", "model")


@pytest.mark.parametrize("command", ["init", "import"])
def test_a_config_is_not_printed_into_the_file_that_it_is_made_from(command):
    file = save_table("rows.csv", ROWS)
    if command == "import":
        features = "input_features: [{name: x, type: number}]\n"
        file = write("ludwig.yaml", features + "output_features: [{name: y, type: category}]\n")
    before = file.read_bytes()
    with file.open("a") as appended, contextlib.redirect_stdout(appended):
        code = main([command, str(file)])
    assert (code, file.read_bytes()) == (2, before)


def test_earlier_predictions_are_replaced_beside_the_input_and_in_the_run(run):
    for output in ("new/predictions.csv", "run/predictions.csv"):
        write(output, "id,y\n")
        tpuexp("predict", run, "new/mine.csv", "-o", output).succeeded()
        assert len(rows_of(output)) == len(ROWS)

"""`tpuexp runs`, and `tpuexp report` on a folder of runs."""

import json
import re
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
import yaml

import tpuexp as library
from tpuexp.config.keys import flatten
from tpuexp.report.terminal import Terminal
from tpuexp.runs.folder import Folder
from tpuexp.runs.result import UNFINISHED
from tpuexp.runs.skimming import skim_config, skim_manifest

from commands import QUICK, ROOT, history_of, prepared, result_of, start, tpuexp, wait_until, write
from made_tables import mixed_rows, save_table, table


def listed(*arguments):
    rows = json.loads(tpuexp("runs", "--json", *arguments).succeeded().out)
    return {Path(row["path"]).name: row for row in rows}


def column(key, *arguments):
    return {name: row[key] for name, row in listed(*arguments).items()}


def edit(file, change):
    content = yaml.safe_load(file.read_text()) if file.suffix == ".yaml" else read_json(file)
    change(content)
    is_yaml = file.suffix == ".yaml"
    file.write_text(yaml.safe_dump(content) if is_yaml else json.dumps(content, indent=2))


def read_json(file):
    return json.loads(Path(file).read_text())


@pytest.fixture
def copy(shared_quick_run):
    """Makes a copy of a real run, on the next day, with other values."""
    days = iter(range(10, 30))

    def make(name, *, tags=(), hparams=(), problem=(), data=(), **result):
        def configure(config):
            config["tags"] = list(tags)
            config["hparams"].update(hparams)
            config["problem"].update(problem)

        def describe(manifest):
            manifest["starts"][0]["date"] = f"2026-03-{next(days)}T12:00:00+00:00"
            manifest["data"].update(data)

        folder = shutil.copytree(shared_quick_run, Path("all", name))
        edit(folder / "config.yaml", configure)
        edit(folder / "manifest.json", describe)
        edit(folder / "result.json", lambda content: content.update(result))
        return folder

    return make


@pytest.fixture
def team(copy):
    copy("slow", value=0.7, hparams={"learning_rate": 1e-5}, tags=["baseline", "v1"])
    copy("deep/fast", value=0.9, hparams={"learning_rate": 0.1}, tags=["v1"])
    copy("final", value=0.99, problem={"train_on_validation": True})
    copy(
        "other_split", value=0.95, problem={"split_seed": 1}, data={"digest": "1", "held_out": "1"}
    )
    copy("low_loss", metric="loss", value=0.2)
    copy("high_loss", metric="loss", value=0.8)
    copy("diverged", status="diverged", value=None, reason="the loss is NaN")


def test_only_scores_that_compare_are_ranked_in_their_metrics_direction(team):
    ranks = [(name, row["group"], row["rank"]) for name, row in listed("--sort=score").items()]
    assert ranks == [
        *(("low_loss", "A", 1), ("high_loss", "A", 2), ("fast", "B", 1), ("slow", "B", 2)),
        *(("other_split", "C", 1), ("diverged", None, None), ("final", None, None)),
    ]
    header, *lines = tpuexp("runs", "all").succeeded().out.splitlines()
    assert set(header.split()[8:]) == {"learning_rate", "split_seed"}
    slow = r"all/slow +2026-03-\S+ \S+ +digits +linear +accuracy 0.7000 +B2 +complete +baseline"
    assert re.match(slow, lines[6]) and "0.9900 *" in lines[4]


def test_runs_compare_through_one_that_shares_something_with_each(copy):
    for name, digest, held_out in ("a1x", "b1y", "c2y", "d2z", "e3w"):
        copy(name, data={"digest": digest, "held_out": held_out})
    assert column("group") == {**dict.fromkeys("abcd", "A"), "e": "B"}


def test_a_targets_transform_or_loss_leaves_the_held_out_examples_as_they_are():
    data = table(save_table("t.csv", [{"x": n / 7, "y": n / 3} for n in range(30)]), "y")
    changes = ("seed=0", "problem.features.y.transform=log1p", "problem.features.y.loss=huber")
    (same,) = {prepared(*data, change).held_out for change in changes}
    assert same != prepared(*data, "problem.split_seed=1").held_out


def test_a_key_that_one_run_sets_differs_and_one_that_has_no_effect_does_not(copy):
    copy("plain")
    copy("typed", problem={"features": {"label": {"type": "category"}}})
    copy("own_loss", problem={"features": {"label": {"loss": "focal"}}})
    copy("trees", hparams={"learning_rate": 0.5}, epochs=0)
    edit(Path("all/trees/config.yaml"), lambda config: config.update(model={"name": "trees"}))
    own = {"problem.features.label.loss": "focal"}
    assert column("config") == {"plain": {}, "typed": {}, "own_loss": own, "trees": {}}
    assert list(listed("--where=hparams.learning_rate=0.5")) == []


def test_on_a_narrow_terminal_each_line_fits_and_nothing_is_lost(team, monkeypatch):
    monkeypatch.setattr(Terminal, "width", 60)
    header, *lines = tpuexp("runs", "--tag=v1").succeeded().out.splitlines()
    assert header.split() == ["run", "model", "score", "rank", "state"]
    assert max(map(len, lines)) <= 60
    assert {"data=digits", "tags=baseline,v1", "learning_rate=1e-05"} <= set(
        " ".join(lines).split()
    )


def test_filters_and_orders(team):
    for arguments, names in {
        "--tag=v1": "fast slow",
        "--tag=v1 --tag=baseline": "slow",
        "--where=tags!=v1 --where=metric=acc* --where=state=complete": "other_split final",
        "--where=hparams.learning_rate=1e-5": "slow",
        "--where=score>=0.95 --reverse": "final other_split",
        "--where=problem.train_on_validation=true": "final",
        "--where=date<2026-04 --sort=hparams.learning_rate --reverse --limit=1": "fast",
        "--where=model=cnn": "",
    }.items():
        assert list(listed(*arguments.split())) == names.split(), arguments
    shown = column("config", "--tag=v1", "--show=seed")["fast"]
    assert shown == {"hparams.learning_rate": 0.1, "seed": 0}


def test_mistakes_are_refused(copy):
    copy("run")
    tpuexp("runs", "--sort=learning_rate").refused("Did you mean hparams.learning_rate?")
    tpuexp("runs", "--where=score>high").refused("needs a number")
    tpuexp("runs", "--where=date>yesterday").refused("not a date")
    tpuexp("runs", "--where=state=complet").refused("Did you mean complete?")
    tpuexp("runs", "--where=score").refused("--where 'score>0.9'")
    tpuexp("runs", "nowhere").refused("no folder")
    Path("empty").mkdir()
    assert listed("empty") == {}
    tpuexp("report", "empty").refused("holds none")


def test_damaged_and_foreign_folders_and_links_do_not_stop_it(copy):
    Path("all/latest").absolute().parent.mkdir()
    Path("all/latest").symlink_to(copy("whole").absolute())
    Path("all/loop").symlink_to(Path.cwd())
    write("site/manifest.json", "{}")
    copy("elsewhere", status="interrupted", reason=UNFINISHED)
    edit(Path("all/elsewhere/manifest.json"), lambda own: own["starts"][0].update(user="a@b"))
    damages = [
        *(("manifest.json", text) for text in ("", '{"format": 9}', '{"format": 1}')),
        *(("config.yaml", text) for text in ("", "problem: [", "problem: {name: digits}")),
        *(("result.json", f'{{"format": 1, {text}}}') for text in ('"value": []', '"status": 3')),
    ]
    for number, (name, text) in enumerate(damages):
        write(copy(f"damaged{number}") / name, text)
    expected = {f"damaged{number}": "damaged" for number in range(len(damages))}
    assert column("state") == expected | {"whole": "complete", "elsewhere": "unfinished"}
    assert "from a newer tpuexp" in listed()["damaged1"]["reason"]
    assert "all/whole" in tpuexp("runs").succeeded().out


def test_users_text_stays_text_and_secrets_stay_out(copy):
    odd = "[red]<b>\x1b[2J\n"
    copy(f"{odd}#", tags=[odd, r"\${x}"], problem={"path": "https://host/t.csv?sig=hunter2"})
    printed = tpuexp("runs").succeeded().out
    assert len(printed.splitlines()) == 2 and printed.count(r"[red]<b>\x1b[2J\n") == 2
    assert listed()[f"{odd}#"]["tags"] == [odd, "${x}"]
    tpuexp("report", "all").succeeded()
    body = Path("all/report.html").read_text().partition("<main>")[2].partition("</main>")[0]
    assert "<b>" not in body and "hunter2" not in body + printed + str(listed())


def test_skimming_reads_what_a_full_parse_does(copy):
    odd = 'a\nb: 1\n  c: 2\n\n  "data": {\n  }'
    features = {odd: {"type": "set", "separator": odd}, "007": {"type": "text"}}
    folder = Folder(
        copy("run", tags=[odd, "a\nb: 1\nc: 2"], problem={"features": features, "id": [odd]})
    )
    edit(folder.path / "manifest.json", lambda own: own["data"]["described"].update({odd: odd}))
    assert skim_config(folder) == flatten(yaml.safe_load(Path("all/run/config.yaml").read_text()))
    whole = folder.manifest
    whole["data"]["features"]["inputs"] = {"image": {"name": "image"}}
    assert skim_manifest(folder) == whole


def test_the_folders_of_the_first_release_are_listed():
    with tarfile.open(ROOT / "tests/release/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    rows = listed()
    complete = dict.fromkeys(["table", "forecast", "decoder", "sweep"], "complete")
    assert column("state") == complete | dict.fromkeys(
        ["cut_off_run", "cut_off_sweep"], "interrupted"
    )
    assert all(row["score"] == result_of(name)["value"] for name, row in rows.items())
    assert [rows[name]["rank"] for name in ("cut_off_sweep", "sweep")] == [1, 2]
    assert sorted(listed("sweep/trials")) == ["0", "1", "2"]


def test_the_report_of_a_folder_ranks_each_group_and_links_to_its_runs(team):
    write("all/slow/report.html", "")
    write("all/low_loss/metrics.jsonl", "damaged\n")
    tpuexp("report", "all").succeeded()
    page = Path("all/report.html").read_text()
    tables = re.findall(r'<table class="runs.*?</table>', page, re.DOTALL)
    names = [re.findall(r'<td title="tpuexp[^>]*>(?:<a [^>]*>)?([\w/]+)', own) for own in tables]
    assert names == [
        *(["low_loss", "high_loss"], ["deep/fast", "slow"]),
        *(["other_split"], ["diverged", "final"]),
    ]
    assert '<a href="slow/report.html">' in page and "learning_rate" in tables[1]
    assert page.count("differs from that of the runs above") == 1


def test_a_runs_report_gives_its_command_and_commit(copy):
    start = {"command": "tpuexp tags=[<b>]", "commit": "0123456789abcdef", "dirty": True}
    edit(copy("run") / "manifest.json", lambda manifest: manifest["starts"][0].update(start))
    tpuexp("report", "all/run").succeeded()
    page = Path("all/run/report.html").read_text()
    assert "Started on 2026-03-10 at commit 0123456789 with uncommitted changes:" in page
    assert "<code>tpuexp tags=[&lt;b&gt;]</code>" in page


def test_a_finished_run_takes_new_tags_and_keeps_them(quick_run):
    for tags, stored in (("tags=[2024,花 x]", ["2024", "花 x"]), ("seed=0", ["2024", "花 x"])):
        assert "nothing is trained" in tpuexp(*QUICK, tags, "out=run").succeeded().out
        assert listed()["run"]["tags"] == stored
    assert listed()["run"]["command"].startswith("tpuexp model=linear hparams.epochs=2 out=")


@pytest.mark.slow
def test_runs_and_sweeps_with_other_inputs_compare_and_another_split_does_not(worker_thread):
    data = [
        *table(save_table("t.csv", mixed_rows(60)), "liked"),
        "model=linear",
        "hparams.epochs=1",
    ]
    library.run([*data, "problem.inputs=[size]", "out=size"])
    tpuexp(*data, "problem.inputs=[size]", "problem.split_seed=1", "out=split").succeeded()
    sweep = [*data, "problem.inputs=[colour]", "hparams.dropout=0,0.2", "out=sweep", "-m"]
    tpuexp(*sweep, "tags=[first]").succeeded()
    tpuexp(*sweep, "tags=[second]").succeeded()
    rows = listed()
    assert column("group") == {"size": "A", "sweep": "A", "split": "B"}
    assert rows["sweep"]["tags"] == ["second"] and rows["sweep"]["trials"]["complete"] == 2
    assert rows["sweep"]["command"].endswith("-m 'tags=[first]'")
    assert rows["size"]["command"].endswith("out=size")
    assert len(read_json("sweep/manifest.json")["starts"]) == 2
    assert "starts" not in read_json("sweep/trials/0/manifest.json")


@pytest.mark.slow
@pytest.mark.forks
@pytest.mark.parametrize("sweep", [(), ("hparams.dropout=0,0.1", "-m")], ids=["run", "sweep"])
def test_a_job_is_running_and_then_killed_or_interrupted(sweep):
    trained = "job/trials/0" if sweep else "job"
    for number, state in ((signal.SIGINT, "interrupted"), (signal.SIGKILL, "killed")):
        epochs = len(history_of(trained))
        job = start("model=linear", "hparams.epochs=100000", f"tags=[{state}]", "out=job", *sweep)
        try:
            wait_until(lambda: len(history_of(trained)) > epochs, job)  # noqa: B023
            assert column("state") == {"job": "running"}
        finally:
            job.send_signal(number)
            job.communicate()
        assert column("state") == {"job": state} and column("tags") == {"job": [state]}

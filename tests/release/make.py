"""Stores what the installed tpuexp writes, and its public names, for later versions to keep to.

Run it with a release installed: PYTHONPATH=tests/support python tests/release/make.py
"""

import datetime
import json
import os
import shutil
import signal
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

from tpuexp.core import events
from tpuexp.runs.result import FORMAT

from commands import finish, history_of, start, tpuexp, wait_until, write
from made_tables import mixed_rows, save_table
from public_names import public_names
from samples import class_folders, small_backbone

HERE = Path(__file__).resolve().parent
# Saved paths are absolute. They name this folder, as if all had been copied from another machine.
ORIGIN = "/release"

NUMBERS = (
    "problem=table problem.path=data/orders.csv problem.target=price problem.inputs=[size,point] "
    "model=mlp model.width=8 hparams.dropout=0 hparams.batch_size=16"
)
COMMANDS = {
    "table": "problem=table problem.path=data/orders.csv problem.target=[price,liked,labels] "
    "model=mlp model.width=8 hparams.epochs=3",
    "forecast": "problem=forecast problem.path=data/sales.csv problem.target=sold "
    "problem.group=shop problem.window=7 problem.horizon=2 model=linear hparams.epochs=3",
    "decoder": "problem=table problem.path=data/words.csv problem.target=back model=transformer "
    "model.width=16 model.depth=1 model.beam_size=2 hparams.epochs=8 hparams.batch_size=32 "
    "hparams.learning_rate=0.01",
    "sweep": f"{NUMBERS} hparams.epochs=2 hparams.learning_rate=interval(0.001,0.1) "
    "search.trials=3 -m",
    "cut_off_run": "problem=images problem.path=data/photos problem.image_size=16 model=resnet "
    "model.weights=data/backbone.keras hparams.unfreeze=1 hparams.stages.probe.epochs=2 "
    "hparams.epochs=3 hparams.batch_size=8 hparams.augment.crop=0.2",
    "cut_off_sweep": f"{NUMBERS} hparams.epochs=20 hparams.learning_rate=interval(0.001,0.01) "
    "search.trials=3 search.pruner=none -m",
}
NEW_DATA = {
    "table": "data/new_orders.csv",
    "forecast": "data/sales.csv",
    "decoder": "data/new_words.csv",
    "sweep": "data/new_orders.csv",
}


def arguments(name, out=None):
    return [*COMMANDS[name].split(), f"out={out or name}"]


def write_data():
    def words(numbers):
        spelled = (f"{number * 7919 % 10_000}" for number in numbers)
        return [{"word": " ".join(word), "back": " ".join(word[::-1])} for word in spelled]

    save_table("data/orders.csv", mixed_rows(120))
    save_table("data/new_orders.csv", mixed_rows(8, seed=1))
    save_table("data/words.csv", words(range(300)))
    save_table("data/new_words.csv", words(range(300, 308)))
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(n) for n in range(60)]
    sales = [
        {"day": day, "shop": shop, "sold": size * (10.5 + day.weekday()) + day.day}
        for day in days
        for shop, size in (("north", 1), ("south", 3))
    ]
    save_table("data/sales.csv", sales)
    class_folders("data/photos")
    small_backbone("data/backbone.keras")


def cut_off_run():
    """Ctrl-C comes in the second stage, so the checkpoint has every part."""

    def interrupt(event):
        if isinstance(event, events.EpochEnded) and (event.stage, event.epoch) == ("last", 1):
            signal.raise_signal(signal.SIGINT)

    with events.listening(interrupt):
        assert tpuexp(*arguments("cut_off_run")).code == 130


def cut_off_sweep():
    """One trial is complete, one has a checkpoint, and one is not begun."""
    process = start(*arguments("cut_off_sweep"))
    wait_until(lambda: history_of("cut_off_sweep/trials/1"), process)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process).code == 130
    assert list(Path("cut_off_sweep/trials/1/checkpoints").glob("step-*")), "too late; try again"


def write_artifacts():
    write("commands.json", json.dumps({name: arguments(name) for name in COMMANDS}, indent=1))
    for name in NEW_DATA:
        tpuexp(*arguments(name)).succeeded()
    tpuexp("export", "sweep", "--format=savedmodel", "-o", "export").succeeded()
    cut_off_run()
    cut_off_sweep()
    shutil.copytree(
        Path(os.environ["TPUEXP_CACHE"], f"shards-v{FORMAT}"), f"cache/shards-v{FORMAT}"
    )


def write_expected():
    write("new_data.json", json.dumps(NEW_DATA, indent=1))
    for name, data in NEW_DATA.items():
        tpuexp("predict", name, data, "--probabilities", "-o", f"expected/{name}.csv").succeeded()
    for name, run in (("cut_off_run", "whole_run"), ("cut_off_sweep", "whole_sweep/trials/1")):
        whole = Path(run).parts[0]
        tpuexp(*arguments(name, out=whole)).succeeded()
        write(f"expected/{name}.json", json.dumps(history_of(run)))
        shutil.rmtree(whole)


def pack(folder, archive):
    def without_owner(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    for file in [file for file in folder.rglob("*") if file.is_file()]:
        if file.name == "report.html" or file.suffix == ".lock":  # reports are written anew
            file.unlink()
        elif file.suffix in (".yaml", ".json", ".log", ".csv"):
            file.write_bytes(file.read_bytes().replace(bytes(folder), ORIGIN.encode()))
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(folder.iterdir()):
            packed.add(path, path.name, filter=without_owner)


def main():
    write(HERE / f"format-{FORMAT}.txt", "".join(f"{line}\n" for line in public_names()))
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        os.environ["TPUEXP_CACHE"] = cache
        with chdir(scratch):
            write_data()
            write_artifacts()
            write_expected()
        pack(Path(scratch).resolve(), HERE / f"format-{FORMAT}.tar.xz")


if __name__ == "__main__":
    main()

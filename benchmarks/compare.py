"""tpuexp beside its peers, each as a whole process from an empty cache.

python benchmarks/compare.py ASSETS [WORK ...]

ASSETS has weights/efficientnet_lite0.keras, and in data/ flower_photos, petals and adult.
"""

import argparse
import csv
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import same_data
from processes import Measured, python, scratch_folder

HERE = Path(__file__).absolute().parent
WEIGHTS = "weights/efficientnet_lite0.keras"
UNPRUNED = ("-m", "search.pruner=none")
PROBES = "flower_photos, 20 probes"


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    peer: str
    ratio: str
    is_met: bool


@dataclass(frozen=True)
class Setting:
    assets: Path
    folder: Path
    tuner_trials: int
    repeats: int
    release: str | None

    def tpuexp(self, *arguments: object, **options: Any) -> Measured:
        return python(self.folder, "-m", "tpuexp", *arguments, "out=out", **options)

    def peer(self, script: str, *arguments: object) -> Measured:
        return python(self.folder, HERE / "peers" / script, *arguments)

    def flowers(self, data: Path) -> tuple[str, ...]:
        weights = f"model.weights={self.assets / WEIGHTS}"
        return "problem=flowers", f"problem.path={data}", "model=efficientnet", weights

    def probes(self, trials: int = 20) -> tuple[Measured, Path]:
        """Also the lists of its photos, so that a peer has the same splits."""
        root, lists = self.assets / "data/flower_photos", self.folder / "photos.json"
        recipe = "hparams=linear_probe", "hparams.epochs=3", f"search.trials={trials}", *UNPRUNED
        ended = self.tpuexp(*self.flowers(root), *recipe)
        same_data.write_photo_lists(self.folder, root, lists)
        return ended, lists

    def tuner(self, photos: Path, trials: int) -> tuple[float, float, str]:
        """Its seconds for so many trials, its best accuracy, and how that was measured."""
        run = min(self.tuner_trials, trials)
        ended = self.peer("tuner_probe.py", photos, self.assets / WEIGHTS, run, 3)
        seconds = ended.seconds + (trials - run) * min(ended.answer["trial_seconds"])
        return seconds, ended.answer["accuracy"], f"{run} trials, scaled by their quickest"

    def within(self, name: object) -> "Setting":
        (folder := self.folder / str(name)).mkdir()
        return Setting(self.assets, folder, self.tuner_trials, self.repeats, self.release)

    @property
    def value(self) -> float:
        return float(json.loads((self.folder / "out/result.json").read_text())["value"])

    @property
    def trials(self) -> list[dict[str, str]]:
        file = self.folder / "out/trials.csv"
        return list(csv.DictReader(file.read_text().splitlines())) if file.exists() else []


def floor(setting: Setting) -> Iterator[Row]:
    limits, theirs = {20: 1.2, 200: 1.75}, []
    ours: dict[int, list[Measured]] = {trials: [] for trials in limits}
    for repeat in range(setting.repeats):
        for trials in limits:
            own = setting.within(f"{repeat}_{trials}")
            ended, lists = own.probes(trials)
            ours[trials].append(ended)
        theirs.append(own.peer("backbone_once.py", lists, setting.assets / WEIGHTS))
    for trials, runs in ours.items():
        ratio, peer = _median(runs) / _median(theirs), f"the floor: {_spread(theirs)}"
        work, is_met = f"flower_photos, {trials} probes", ratio <= limits[trials]
        yield Row(work, _spread(runs), peer, f"{ratio:.2f} times as long", is_met)


def release(setting: Setting) -> Iterator[Row]:
    if not setting.release:
        return
    sweep = "model=mlp", "model.width=64", "hparams.epochs=20", "search.trials=64", *UNPRUNED
    ours, theirs = [], []
    for repeat in range(setting.repeats):
        new, old = setting.within(repeat), setting.within(f"{repeat}_release")
        ours.append(new.tpuexp(*sweep))
        theirs.append(old.tpuexp(*sweep, executable=setting.release))
    ratio = _median(theirs) / _median(ours)
    yield Row(
        "digits, 64 trials of mlp",
        f"{_spread(ours)}, accuracy {new.value:.3f}",
        f"version 0.1: {_spread(theirs)}, accuracy {old.value:.3f}",
        f"{ratio:.1f} times faster",
        ratio >= 4,
    )


def probe(setting: Setting) -> Iterator[Row]:
    ended, lists = setting.probes()
    seconds, (theirs, accuracy, how) = ended.seconds, setting.tuner(lists, 20)
    ours = f"{seconds:.0f} s, accuracy {setting.value:.3f}"
    early = max(float(trial["value"]) for trial in setting.trials[: setting.tuner_trials])
    yield Row(
        PROBES,
        f"{ours} ({early:.3f} after {setting.tuner_trials} trials)",
        f"KerasTuner: {theirs:.0f} s, accuracy {accuracy:.3f} ({how})",
        f"{theirs / seconds:.1f} times faster",
        theirs / seconds >= 20 and early >= accuracy,
    )


def digits(setting: Setting) -> Iterator[Row]:
    seconds = setting.tpuexp("model=cnn", "hparams.epochs=5", "search.trials=40", *UNPRUNED).seconds
    rows = setting.folder / "rows.json"
    rows.write_text(json.dumps(list(map(int, same_data.ids(setting.folder)["validation"]))))
    theirs = setting.peer("optuna_digits.py", rows, 40, 5)
    yield Row(
        "digits, 40 trials",
        f"{seconds:.0f} s, accuracy {setting.value:.3f}",
        f"Optuna and fit: {theirs.seconds:.0f} s, accuracy {theirs.answer['accuracy']:.3f}",
        f"{theirs.seconds / seconds:.1f} times faster",
        theirs.seconds / seconds >= 4,
    )


def petals(setting: Setting) -> Iterator[Row]:
    root = setting.assets / "data/petals"
    seconds = setting.tpuexp(*setting.flowers(root), "-m").seconds
    theirs, _, how = setting.tuner(root, 10)
    yield Row(
        "petals, the default sweep",
        f"{seconds:.0f} s, macro-F1 {setting.value:.3f}",
        f"10 KerasTuner trials: {theirs:.0f} s ({how})",
        f"{seconds / theirs:.2f} of that time",
        seconds <= theirs and setting.value >= 0.92,
    )


def feeding(setting: Setting) -> Iterator[Row]:
    arguments = *setting.flowers(setting.assets / "data/flower_photos"), "hparams=fine_tune_all"
    paces = python(setting.folder, HERE / "feeding.py", *arguments, "hparams.batch_size=32").answer
    ratio = paces["pipeline"] / paces["constant"]
    yield Row(
        "the whole network, augmented",
        f"{paces['pipeline']:.1f} images/s",
        f"one constant batch: {paces['constant']:.1f} images/s",
        f"{ratio:.2f} of its pace",
        ratio >= 0.9,
    )


def adult(setting: Setting) -> Iterator[Row]:
    table = f"problem.path={setting.assets}/data/adult/train.csv", "problem.target=income"
    arguments = "problem=table", *table, "hparams.epochs=10", "hparams.batch_size=256"
    arrays, ours, theirs = setting.folder / "arrays.npz", [], []
    for repeat in range(setting.repeats):
        own = setting.within(repeat)
        ours.append(own.tpuexp(*arguments))
        same_data.write_arrays(own.folder, arrays)
        theirs.append(own.peer("fit_table.py", "out/model.keras", arrays, 10, 256))
    seconds, their_seconds = _median(ours), _median(theirs)
    yield Row(
        "adult, 10 epochs",
        f"{seconds:.1f} s, AUC {own.value:.3f}",
        f"fit from arrays: {their_seconds:.1f} s, AUC {theirs[-1].answer['auc']:.3f}",
        f"{seconds / their_seconds:.2f} times as long",
        seconds <= their_seconds,
    )


def long_sweep(setting: Setting) -> Iterator[Row]:
    arguments = "model=cnn", "hparams.epochs=5", "search.trials=200", *UNPRUNED
    looks = setting.tpuexp(*arguments, trials=lambda: len(setting.trials)).megabytes
    early = next(megabytes for trials, megabytes in looks if trials >= 10)
    most = max(megabytes for trials, megabytes in looks if trials >= 10)
    yield Row(
        "digits, 200 trials",
        f"at most {most:,.0f} MB",
        f"after 10 trials: {early:,.0f} MB",
        f"{most / early - 1:+.1%}",
        most / early <= 1.1,
    )


def more_images(setting: Setting) -> Iterator[Row]:
    def measured(copies: int) -> Measured:
        own, root = setting.within(copies), setting.assets / "data/flower_photos"
        for photo in root.glob("*/*.jpg"):
            (folder := own.folder / "photos" / photo.parent.name).mkdir(parents=True, exist_ok=True)
            for copy in range(copies):
                (folder / f"{copy}_{photo.name}").symlink_to(photo)
        recipe = "hparams=linear_probe", "hparams.epochs=3"
        return own.tpuexp(*own.flowers(own.folder / "photos"), *recipe, trials=lambda: 0)

    once, tenfold = measured(1), measured(10)
    longer, larger = tenfold.seconds / once.seconds, tenfold.peak_megabytes / once.peak_megabytes
    yield Row(
        "flower_photos ten times over",
        f"{tenfold.seconds:.0f} s, {tenfold.peak_megabytes:,.0f} MB",
        f"once: {once.seconds:.0f} s, {once.peak_megabytes:,.0f} MB",
        f"{longer:.1f} times the time, {larger:.2f} times the memory",
        longer <= 11 and larger <= 1.3,
    )


def start_up(setting: Setting) -> Iterator[Row]:
    def seconds(*arguments: str, code: int = 0) -> float:
        return _median([python(setting.folder, *arguments, code=code) for _ in range(5)])

    theirs = seconds("-c", "import tensorflow")
    for argument, code in (("--help", 0), ("list", 0), ("hparams.learning_rte=1", 2)):
        ours = seconds("-m", "tpuexp", argument, code=code)
        peer, ratio = f"import tensorflow: {theirs:.2f} s", ours / theirs
        yield Row(f"`{argument}`", f"{ours:.2f} s", peer, f"{ratio:.2f} of its time", ratio <= 0.25)


def _median(runs: list[Measured]) -> float:
    return statistics.median(run.seconds for run in runs)


def _spread(runs: list[Measured]) -> str:
    seconds = [run.seconds for run in runs]
    return f"{_median(runs):.0f} s ({min(seconds):.0f} to {max(seconds):.0f})"


WORKS: dict[str, Callable[[Setting], Iterator[Row]]] = {
    work.__name__: work
    for work in (
        probe,
        floor,
        release,
        digits,
        petals,
        feeding,
        adult,
        long_sweep,
        more_images,
        start_up,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}")
    parser.add_argument("--tuner-trials", type=int, default=2, help="that KerasTuner really runs")
    parser.add_argument("--repeats", type=int, default=3, help="of floor, release and adult")
    parser.add_argument("--release", metavar="PYTHON", help="one that has version 0.1 installed")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"unknown work {unknown.pop()}")
    print("| work | tpuexp | against | ratio | target |\n|---|---|---|---|---|", flush=True)
    for name in options.works or WORKS:
        with scratch_folder() as folder:
            assets = options.assets.absolute()
            for row in WORKS[name](
                Setting(assets, folder, options.tuner_trials, options.repeats, options.release)
            ):
                cells = row.work, row.ours, row.peer, row.ratio, "met" if row.is_met else "missed"
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

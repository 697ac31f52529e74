"""What compressing, exporting and serving cost, with each step a whole `tpuexp` command.

python benchmarks/deploying.py ASSETS [WORK ...]

ASSETS is as for compare.py. Fashion-MNIST comes from Debian's dataset-fashion-mnist.
"""

import argparse
import base64
import csv
import gzip
import json
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from clients import Load, loaded, server
from PIL import Image
from prepare import write_table
from processes import python, scratch_folder

HERE = Path(__file__).absolute().parent
FASHION = Path("/usr/share/datasets/fashion-mnist")
SEEDS = (0, 1, 2)


@dataclass
class Setting:
    assets: Path
    folder: Path
    epochs: int
    seconds: float

    def tpuexp(self, *arguments: object) -> str:
        return python(self.folder, "-m", "tpuexp", *arguments).output

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_text())

    def fashion(self, seed: int) -> str:
        """The folder of a dense run, which is trained once."""
        recipe = "model=cnn", f"hparams.epochs={self.epochs}", f"seed={seed}"
        self.tpuexp(*self.fashion_problem, *recipe, f"out=dense{seed}")
        return f"dense{seed}"

    @cached_property
    def fashion_problem(self) -> tuple[str, ...]:
        for split, name in (("train", "train"), ("test", "t10k")):
            pixels = _idx(f"{name}-images-idx3", 16).reshape(-1, 28, 28)
            for number, label in enumerate(_idx(f"{name}-labels-idx1", 8)):
                (folder := self.folder / f"fashion/{split}/{label}").mkdir(
                    parents=True, exist_ok=True
                )
                Image.fromarray(pixels[number]).save(folder / f"{number}.png", compress_level=0)
        grey = "problem.image_size=28", "problem.features.image.channels=1"
        return "problem=images", "problem.path=fashion", *grey

    @cached_property
    def flowers(self) -> str:
        data = f"problem.path={self.assets}/data/flower_photos"
        weights = f"model.weights={self.assets}/weights/efficientnet_lite0.keras"
        self.tpuexp(
            "problem=flowers",
            data,
            "model=efficientnet",
            weights,
            "hparams=linear_probe",
            "out=flowers",
        )
        return "flowers"

    @cached_property
    def adult(self) -> str:
        data = f"problem.path={self.assets}/data/adult/train.csv", "problem.target=income"
        self.tpuexp("problem=table", *data, "out=adult")
        return "adult"

    def bodies(self, run: str) -> list[bytes]:
        """Requests of one example each."""
        examples: list[Any]
        if run == "flowers":
            photos = sorted(self.assets.glob("data/flower_photos/*/*.jpg"))[::20]
            examples = [{"b64": base64.b64encode(file.read_bytes()).decode()} for file in photos]
        else:
            with (self.assets / "data/adult/train.csv").open() as file:
                rows = islice(csv.DictReader(file), 1000)
                examples = [
                    {k: int(v) if v.strip().isdigit() else v for k, v in r.items()} for r in rows
                ]
        return [json.dumps({"instances": [example]}).encode() for example in examples]

    def scores(self, *runs: str) -> str:
        def spread(split: str) -> str:
            values = [self.read(f"{run}/result.json")["metrics"][split]["accuracy"] for run in runs]
            deviation = f" ± {statistics.stdev(values):.4f}" if values[1:] else ""
            return f"{split} {statistics.mean(values):.4f}{deviation}"

        return f"{spread('validation')}, {spread('test')}"


def pruning(setting: Setting) -> Iterator[str]:
    printed = setting.tpuexp("compress", setting.fashion(0), "--method", "prune", "-o", "pruned")
    yield f"dense: {setting.scores('dense0')}; pruned: {setting.scores('pruned')}"
    yield printed.rpartition("\n\n")[0].rpartition("\n\n")[2]


def morphnet(setting: Setting) -> Iterator[str]:
    def compressed(seed: int) -> None:
        command = "compress", setting.fashion(seed), "--method", "morphnet"
        setting.tpuexp(*command, "-o", f"morphnet{seed}")
        setting.tpuexp(*command, "--strength", "0", "-o", f"uniform{seed}")

    _ = setting.fashion_problem
    with ThreadPoolExecutor() as pool:  # only scores are compared, so they may share the cores
        list(pool.map(compressed, SEEDS))
    yield f"dense: {setting.scores(*(f'dense{seed}' for seed in SEEDS))}"
    for name in ("morphnet", "uniform"):
        records = [setting.read(f"{name}{seed}/compression.json") for seed in SEEDS]
        shares = [round(r["after"]["flops"] / r["before"]["flops"], 3) for r in records]
        sizes = [r["after"]["parameters"] for r in records]
        yield f"{name}: {setting.scores(*(f'{name}{seed}' for seed in SEEDS))}"
        yield f"  FLOPs {shares}, parameters {sizes}, filters {[r['conv_widths'] for r in records]}"


def int8(setting: Setting) -> Iterator[str]:
    for options in ((), ("--quantize", "int8")):
        command = "export", setting.flowers, "--format", "litert", *options, "-o", "flowers.tflite"
        yield setting.tpuexp(*command).split("\n\n")[1]
    command = "export", setting.adult, "--format", "litert", "--quantize", "int8"
    yield setting.tpuexp(*command, "-o", "adult.tflite").split("\n\n")[1]


def latency(setting: Setting) -> Iterator[str]:
    medians = []
    for command in (("-m", "tpuexp", "serve"), (HERE / "peers/serve_keras_predict.py",)):
        with server(setting.folder, *command, setting.adult) as running:
            medians.append(loaded(running, setting.bodies("adult"), 1, 10).median_ms)
    ours, theirs = medians
    yield f"adult, one client: {ours:.2f} ms, and with Model.predict {theirs:.1f} ms"


def load(setting: Setting) -> Iterator[str]:
    for run in (setting.adult, setting.flowers):
        for batch in (32, 1):
            with server(
                setting.folder, "-m", "tpuexp", "serve", run, "--max-batch", batch
            ) as running:
                found: Load = loaded(running, setting.bodies(run), 32, setting.seconds)
            memory = ", ".join(f"{megabytes:,.0f}" for megabytes in found.megabytes)
            yield (
                f"{run}, --max-batch {batch}: {found.a_second:,.0f} a second, median "
                f"{found.median_ms:.0f} ms, {found.errors} errors; MB after each sixth: {memory}"
            )


def streaming(setting: Setting) -> Iterator[str]:
    for rows in (100_000, 1_000_000, 5_000_000):
        (folder := setting.folder / str(rows)).mkdir()
        write_table(folder, rows)
        data = f"{folder}/*.csv"
        if not (setting.folder / "rows").exists():
            recipe = "problem.target=target", "hparams.epochs=1"
            setting.tpuexp("problem=table", f"problem.path={data}", *recipe, "out=rows")
            continue
        command = "-m", "tpuexp", "predict", "rows", data, "-o", "predictions.csv"
        ended = python(setting.folder, *command, trials=lambda: 0)
        yield f"predict, {rows:,} rows: {ended.seconds:.0f} s, {ended.peak_megabytes:,.0f} MB"


def _idx(name: str, header: int) -> Any:
    return np.frombuffer(gzip.decompress((FASHION / f"{name}-ubyte.gz").read_bytes())[header:], "B")


WORKS: dict[str, Callable[[Setting], Iterator[str]]] = {
    work.__name__: work for work in (morphnet, pruning, int8, latency, load, streaming)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}")
    parser.add_argument("--epochs", type=int, default=6, help="of each training on Fashion-MNIST")
    parser.add_argument("--seconds", type=float, default=60, help="of each load")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"unknown work {unknown.pop()}")
    with scratch_folder() as folder:
        setting = Setting(options.assets.absolute(), folder, options.epochs, options.seconds)
        for name in options.works or WORKS:
            for text in WORKS[name](setting):
                print(text, flush=True)


if __name__ == "__main__":
    main()

"""Sweeps with packs against the same sweeps without, each a whole process from an empty cache.

python benchmarks/packs.py ASSETS [NAME ...] [--seeds 1]

ASSETS has in data/ titanic, adult and sms_spam.
"""

import argparse
import json
import statistics
from pathlib import Path

from processes import python, scratch_folder

TITANIC = "problem=table problem.path={data}/titanic/train.csv problem.target=Survived"
SWEEPS = {
    "digits_64_trials": "model=mlp model.width=64 search.trials=64 hparams.epochs=20",
    "digits_linear": "model=linear",
    "digits_mlp": "model=mlp",
    "digits_cnn": "model=cnn",
    "titanic_mlp": TITANIC,
    "titanic_realmlp": f"{TITANIC} model=realmlp",
    "titanic_tabm": f"{TITANIC} model=tabm",
    "titanic_ft_transformer": f"{TITANIC} model=ft_transformer",
    "adult_mlp": "problem=table problem.path={data}/adult/train.csv problem.target=income",
    "sms_spam": "problem=table problem.path={data}/sms_spam/sms.tsv problem.target=label",
}


def measure(arguments: list[str]) -> tuple[float, float, str]:
    """Return the sweep's seconds, its best score, and what it decided about packs."""
    with scratch_folder() as folder:
        seconds = python(folder, "-m", "tpuexp", *arguments, "out=out", "-m").seconds
        value = json.loads((folder / "out/result.json").read_text())["value"]
        log = (folder / "out/trials/0/train.log").read_text().splitlines()
    said = [line[20:] for line in log if "Pack:" in line or "one at a time" in line]
    return seconds, value, said[0] if said else "One at a time, in a compiled loop."


def describe(runs: list[tuple[float, float, str]]) -> str:
    seconds, values, _ = zip(*runs, strict=True)
    spread = f" ± {statistics.stdev(values):.4f}" if values[1:] else ""
    return f"{statistics.mean(seconds):.0f} s, {statistics.mean(values):.4f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SWEEPS)}")
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    print("| sweep | auto | search.pack=1 | what auto chose |\n|---|---|---|---|", flush=True)
    for name in options.names or SWEEPS:
        arguments = [
            a.format(data=options.assets.absolute() / "data") for a in SWEEPS[name].split()
        ]
        packed, alone = [], []
        for seed in range(options.seeds):
            packed.append(measure([*arguments, f"seed={seed}"]))
            alone.append(measure([*arguments, f"seed={seed}", "search.pack=1"]))
        print(f"| {name} | {describe(packed)} | {describe(alone)} | {packed[0][2]} |", flush=True)


if __name__ == "__main__":
    main()

"""What unusual inputs cost: a very wide table, a huge image, and a single image.

python benchmarks/extremes.py [wide_table] [huge_image] [single_image]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image


def tpuexp(folder: Path, *arguments: str) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of a whole process."""
    process = subprocess.Popen(
        [sys.executable, "-m", "tpuexp", *arguments],
        cwd=folder,
        env=os.environ | {"TPUEXP_CACHE": f"{folder}/cache"},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tpuexp {' '.join(arguments)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_photos(folder: Path) -> list[str]:
    random = np.random.default_rng(0)
    for number in range(20):
        file = folder / "photos" / "ab"[number % 2] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(file)
    return ["problem=images", "problem.path=photos"]


def wide_table(folder: Path) -> str:
    values = np.random.default_rng(0).normal(size=(500, 2000))
    header = ",".join([*(f"x{number}" for number in range(2000)), "y"])
    rows = np.column_stack([values, values[:, 0] > 0])
    np.savetxt(folder / "wide.csv", rows, "%.4g", ",", header=header, comments="")
    problem = "problem=table", "problem.path=wide.csv", "problem.target=y"
    seconds, _ = tpuexp(folder, *problem, "hparams.epochs=1")
    return f"one epoch on 500 rows of 2,000 numbers: {seconds:.1f} CPU seconds"


def huge_image(folder: Path) -> str:
    problem = write_photos(folder)
    # In another process, since a child's peak starts from the size of its parent.
    write = "from PIL import Image; Image.new('RGBA', (15000, 15000)).save('photos/a/huge.png')"
    subprocess.run([sys.executable, "-c", write], cwd=folder, check=True)
    seconds, megabytes = tpuexp(folder, "prepare", *problem)
    return f"preparing a transparent PNG of 15,000 pixels: {megabytes:,.0f} MB, {seconds:.1f} CPU s"


def single_image(folder: Path) -> str:
    """`export` times the run and the export on one image, at least 30 times each."""
    tpuexp(folder, *write_photos(folder), "model=cnn", "hparams.epochs=1", "out=run")
    seconds, _ = tpuexp(folder, "export", "run", "--format", "savedmodel", "-o", "model")
    return f"exporting a cnn of 224 pixels: {seconds:.1f} CPU seconds"


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (wide_table, huge_image, single_image)}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory(prefix="tpuexp-benchmark-") as scratch:
            print(benchmarks[name](Path(scratch)), flush=True)

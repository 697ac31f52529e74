"""The time and peak memory of `tpuexp prepare` as a table grows.

python benchmarks/prepare.py [ROWS ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

ROWS_A_FILE = 100_000


def write_table(folder: Path, rows: int) -> None:
    """An id, five numbers, three categories (one of 50,000 values) and a binary target."""
    for start in range(0, rows, ROWS_A_FILE):
        random, count = np.random.default_rng(start), min(ROWS_A_FILE, rows - start)
        numbers = random.normal(size=(5, count)).round(4)
        columns: dict[str, Any] = {"id": np.arange(start, start + count)}
        columns |= {f"number_{position}": values for position, values in enumerate(numbers)}
        for size in (5, 100, 50_000):
            columns[f"one_of_{size}"] = np.char.add(
                "v", random.integers(size, size=count).astype(str)
            )
        columns["target"] = np.where(numbers[0] + random.normal(size=count) > 0, "yes", "no")
        csv.write_csv(pa.table(columns), folder / f"part-{start // ROWS_A_FILE}.csv")


def measure(rows: int) -> tuple[float, float]:
    """Seconds and megabytes of a whole process, from an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        data.mkdir()
        write_table(data, rows)
        problem = ["problem=table", f"problem.path={data}/*.csv", "problem.target=target"]
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "tpuexp", "prepare", *problem],
            env=os.environ | {"TPUEXP_CACHE": f"{scratch}/cache"},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("tpuexp prepare failed")
        return time.perf_counter() - began, usage.ru_maxrss / 1024


if __name__ == "__main__":
    for rows in map(int, sys.argv[1:] or (1_000_000, 10_000_000)):
        seconds, megabytes = measure(rows)
        print(f"{rows:>12,} rows: {seconds:6.1f} s, {megabytes:,.0f} MB")

"""The CPU time of `tpuexp prepare` on JSON Lines in which each row has a key of its own.

python benchmarks/json_keys.py [KEYS ...]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def measure(keys: int) -> tuple[float, int]:
    """CPU seconds and exit code of a whole process, from an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "rows.jsonl")
        rows = ({"x": row / 7, f"key_{row}": 1, "target": row % 2} for row in range(keys))
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        problem = ["problem=table", f"problem.path={path}", "problem.target=target"]
        command = [sys.executable, "-m", "tpuexp", "prepare", *problem]
        before = os.times()
        ended = subprocess.run(
            command, env=os.environ | {"TPUEXP_CACHE": scratch}, capture_output=True, check=False
        )
        return sum(os.times()[2:4]) - sum(before[2:4]), ended.returncode


if __name__ == "__main__":
    for keys in map(int, sys.argv[1:] or (900, 10_000)):
        seconds, code = measure(keys)
        print(f"{keys:>7,} keys: {seconds:5.1f} CPU seconds, exit code {code}")

import re
import sys

import pytest

from commands import ROOT, in_a_process
from made_tables import mixed_rows, save_table, table

# None in sys.modules makes the import fail, as on a machine where it is not installed.
WITHOUT_TENSORFLOW = """
import runpy, sys
sys.modules["tensorflow"] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.extras
@pytest.mark.parametrize("is_table", [False, True], ids=["images", "table"])
def test_the_benchmark_drives_the_jax_step_from_arrays(is_table):
    data = table(save_table("t.csv", mixed_rows(40)), "liked") if is_table else ()
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, ROOT / "benchmarks" / "step_time.py"]
    ended = in_a_process("--arrays", "trainer=jax", *data, command=command).succeeded()
    assert re.fullmatch(r"JAX on 1 × cpu: first step [\d.]+ s, then [\d.]+ ms a step\n", ended.out)

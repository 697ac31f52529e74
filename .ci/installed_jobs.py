"""The README's jobs, run in the current folder with the tpuexp that is installed beside Python.

Between them they use most of the required packages, so that a floor that is too low shows.
"""

import csv
import json
import socket
import subprocess
import sys
import time
import urllib.request
from importlib.metadata import version
from pathlib import Path

import openpyxl
from pyarrow import parquet

TPUEXP = Path(sys.executable).with_name("tpuexp")
TOWNS = "Zürich", "Besançon", "Málaga"
ROWS = [
    {"age": 18 + n * 7 % 60, "town": TOWNS[n % 3], "buys": "yes" if n * 7 % 60 > 30 else "no"}
    for n in range(300)
]
NEW = [{"age": 20, "town": TOWNS[0]}, {"age": 75, "town": TOWNS[1]}]
ANSWERS = ["no", "yes"]


def tpuexp(*arguments):
    print("tpuexp", *arguments, flush=True)
    ended = subprocess.run([TPUEXP, *arguments], capture_output=True, text=True, timeout=900)
    # A library's warning on stderr is a fault too: users would see it in every job.
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout + ended.stderr


def result_of(folder):
    return json.loads(Path(folder, "result.json").read_text())


def sweep_the_digits():
    tpuexp("-m", "search.trials=3", "out=digits")
    result = result_of("digits")
    assert result["trials"]["complete"] == 3 and result["value"] > 0.9, result
    assert "Plotly" in Path("digits/report.html").read_text()


def learn_a_table():
    with Path("train.csv").open("w", encoding="cp1252", newline="") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    recipes = "['model=boosted_trees model.num_iterations=20','model=linear hparams.epochs=2']"
    tpuexp(
        *("problem=table", "problem.path=train.csv", "problem.target=buys", "problem.folds=2"),
        *("search=portfolio", f"search.portfolio={recipes}", "search.workers=1", "out=table"),
    )
    assert result_of("table")["trials"]["complete"] == 2
    assert result_of("table/ensemble")["value"] > 0.95


def predict_a_workbook():
    book = openpyxl.Workbook()
    for cells in (NEW[0], *(row.values() for row in NEW)):
        book.active.append(list(cells))
    book.save("new.xlsx")
    tpuexp("predict", "table/ensemble", "new.xlsx", "-o", "predictions.parquet")
    assert parquet.read_table("predictions.parquet")["buys"].to_pylist() == ANSWERS


def serve():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, body=None):
        return opener.open(f"http://127.0.0.1:{port}{route}", body, timeout=60).read()

    print("tpuexp serve table/ensemble", flush=True)
    command = [TPUEXP, "serve", "table/ensemble", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 600
            while not is_listening(port):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            answer = ask("/v1/models/default:predict", json.dumps({"instances": NEW}).encode())
            assert [row["buys"] for row in json.loads(answer)["predictions"]] == ANSWERS
            assert b"# TYPE" in ask("/metrics") and json.loads(ask("/openapi.json"))["paths"]
        finally:
            server.terminate()
    assert server.returncode == 0


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    print(*(f"{name} {version(name)}" for name in ("tensorflow", "keras", "numpy")), sep=", ")
    sweep_the_digits()
    learn_a_table()
    predict_a_workbook()
    serve()

import os
import shutil
import signal
from urllib.parse import urlsplit

import optuna
import pytest

from commands import (
    QUICK,
    finish,
    history_of,
    result_of,
    start,
    states_of,
    tpuexp,
    wait_until,
)
from databases import files_with, new_database
from samples import free_port

pytestmark = [pytest.mark.extras, pytest.mark.forks]


@pytest.fixture
def url():
    return new_database()


def test_two_machines_join_one_sweep_and_one_takes_over_when_the_other_dies(url, tmp_path):
    arguments = ("model.width=4", "hparams.epochs=10", "search.trials=8", "search.pruner=none")
    arguments += ("out=sweep", "-m")
    machines = [
        start(
            *arguments,
            f"search.storage={url}",
            env=os.environ | {"TPUEXP_CACHE": f"{tmp_path}/{n}"},
        )
        for n in range(2)
    ]
    wait_until(lambda: history_of("sweep/trials/4") and history_of("sweep/trials/5"), machines[0])
    os.killpg(machines[0].pid, signal.SIGKILL)
    killed, survivor = map(finish, machines)
    assert "Trial " in killed.out and "Trial " in survivor.succeeded().out
    assert states_of("sweep") == ["complete"] * 8
    copy = optuna.load_study(study_name=None, storage="sqlite:///sweep/study.db")
    assert copy.best_value == result_of("sweep")["value"]

    password = urlsplit(url).password
    assert not files_with(password, "sweep")
    shown = tpuexp(*arguments, f"search.storage={url}", "--cfg", "all").succeeded()
    assert password not in killed.out + survivor.out + survivor.err + shown.out


def test_a_machine_that_does_not_share_the_folder_is_refused(url, worker_thread):
    arguments = (*QUICK, "search.trials=1", f"search.storage={url}", "out=sweep", "-m")
    tpuexp(*arguments).succeeded()
    tpuexp(*arguments[:3], "out=sweep", "-m").refused("search.storage")
    shutil.rmtree("sweep")
    tpuexp(*arguments).refused("must see the same folder")


@pytest.mark.parametrize("address", ["me:s3cr@t@127.0.0.1:{}/db", "127.0.0.1:{}/db?password=s3cr"])
def test_a_server_that_is_down_is_named_without_the_password(address, monkeypatch):
    storage = f"search.storage=postgresql://{address.format(free_port())}"
    ended = tpuexp(*QUICK, storage, "out=sweep", "-m").refused("127.0.0.1")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "s3cr" not in ended.out + ended.err + tpuexp(*QUICK, storage, "out=sweep", "-m").err

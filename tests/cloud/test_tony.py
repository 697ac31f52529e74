import json
import os
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from commands import composed, finish, result_of, start, tpuexp, write
from samples import free_port


def properties_of(text):
    return {p.findtext("name"): p.findtext("value") for p in ElementTree.fromstring(text)}


def written():
    return properties_of(Path("tony.xml").read_text())


def test_the_file_has_the_tasks_and_the_command_names_it():
    cluster = ["--workers=3", "--ps=1", "--gpus=1", "--memory=2g", "--venv=my env.zip"]
    ended = tpuexp("submit", "tony", "trainer=parameter_server", *cluster).succeeded()
    assert shlex.split(ended.out)[-2:] == ["--conf_file=tony.xml", "--python_venv=my env.zip"]
    expected = {"worker.instances": "3", "worker.gpus": "1", "ps.instances": "1", "ps.memory": "2g"}
    assert {key: written()[f"tony.{key}"] for key in expected} == expected
    assert written()["tony.containers.command"].startswith("venv/bin/python -m tpuexp trainer=")
    assert "Every node must see" in ended.err


def test_text_stays_text_through_xml_hadoop_and_bash(tmp_path):
    name = "a <b> & 'c' $(touch d) ${user.name}"
    data = ["problem=images", f"problem.path={name}", "model=cnn"]
    tpuexp("submit", "tony", *data, "--python=printf-lines").succeeded()
    command = written()["tony.containers.command"]
    assert "${" not in command
    script = f'printf-lines() {{ printf "%s\\n" "$@"; }}; {command}'
    arguments = finish(start(script, command=["bash", "-c"])).succeeded().out.splitlines()[2:]
    assert composed(*arguments).experiment.problem.path == str(tmp_path / name)
    assert not Path("d").exists()


def test_a_dry_run_writes_nothing_and_a_file_of_the_users_is_kept():
    assert "<name>tony.worker.instances" in tpuexp("submit", "tony", "--dry-run").succeeded().out
    assert not list(Path().iterdir())
    write("tony.xml", "<configuration/>")
    tpuexp("submit", "tony").refused("would be overwritten")
    tpuexp("submit", "tony", "--ps=1").refused("trainer=parameter_server")
    tpuexp("submit", "toni").refused("Did you mean tony")


@pytest.mark.slow
def test_two_workers_train_in_the_environment_that_tony_sets():
    job = ["model=linear", "hparams.epochs=1", "trainer=multi_worker", "out=run"]
    tpuexp("submit", "tony", *job, "--workers=2", f"--python={sys.executable}").succeeded()
    properties = written()
    count = int(properties["tony.worker.instances"])
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(count)]}
    tasks = []
    for index in range(count):
        variables = {
            "TF_CONFIG": json.dumps(
                {"cluster": cluster, "task": {"type": "worker", "index": index}}
            ),
            "JOB_NAME": "worker",
            "TASK_INDEX": str(index),
            **({} if index else {"TB_PORT": str(free_port())}),
        }
        Path(f"container{index}").mkdir()
        options = {"env": os.environ | variables, "cwd": f"container{index}"}
        tasks.append(
            start(properties["tony.containers.command"], command=["bash", "-c"], **options)
        )
    try:
        for task in tasks:
            finish(task, timeout=240).succeeded()
    finally:
        for task in tasks:
            task.kill()
    assert result_of("run")["status"] == "complete"
    assert result_of("run")["value"] > 0.5
    assert not list(Path("container1").iterdir())

"""What a folder records of the command that started it."""

import shlex
import subprocess

import pytest

from tpuexp.core.invocation import Invocation

from commands import write


@pytest.mark.parametrize(
    ("argument", "recorded"),
    [
        ("search.storage=postgresql://me:hunter2@db/x", "search.storage=postgresql://me@db/x"),
        ("problem.path=postgresql://me:hun ter'@2@db/x", "problem.path=postgresql://me@db/x"),
        ("problem.path=postgresql://db/x?password=hunter2", "problem.path=postgresql://db/x"),
        ("problem.path=https://abc@host/t.csv?sig=abc", "problem.path=https://host/t.csv?***"),
        ("problem.path=sftp://me:hunter2@host/t.csv", "problem.path=sftp://me@host/t.csv"),
        ("+hydra.launcher._redis_password=a,b", "+hydra.launcher._redis_password=***"),
        ("trainer.callbacks=[{name:x,api_key:abc}]", "trainer.callbacks=[{name:x,api_key:***}]"),
        ("hydra.launcher.setup=[HF_TOKEN=abc]", "hydra.launcher.setup=[HF_TOKEN=***]"),
        ('--experiment-json={"secret":"a\\"b,c","x":1}', '--experiment-json={"secret":***,"x":1}'),
        ("+hydra.job.env_set.DB_PASS=abc", "+hydra.job.env_set.DB_PASS=***"),
        ("hparams.class_weights={pass:1,fail:2}", None),
        ("problem.features.text.max_tokens=9", None),
        ("problem.features.text.tokens=subwords", None),
        ("problem.path=données/train (1).csv", None),
    ],
)  # fmt: skip
def test_the_command_has_no_secret_and_keeps_the_rest(argument, recorded):
    assert shlex.split(Invocation([argument]).record["command"]) == ["tpuexp", recorded or argument]


def test_the_commit_is_that_of_the_working_directory(monkeypatch, tmp_path):
    def git(*arguments):
        identity = "-c", "user.name=A", "-c", "user.email=a@example.com"
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    def state():
        record = Invocation([]).record
        return record["commit"], record["dirty"]

    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert state() == (None, None)
    git("init", "-q")
    assert state() == (None, None)
    git("add", write("my.yaml", "seed: 1"))
    git("commit", "-qm", "Begin")
    write("outputs/untracked", "")
    assert state() == (git("rev-parse", "HEAD"), False)
    write("my.yaml", "seed: 2")
    assert state() == (git("rev-parse", "HEAD"), True)
    monkeypatch.setenv("PATH", "")
    assert state() == (None, None)

"""The example experiments, on the public data sets. cmudict's full run is too long for here."""

import pytest

from commands import result_of, rows_of, tpuexp

pytestmark = pytest.mark.real_data

# These pass their bounds long before their last epoch, and take a minute each to get there.
FEWER_EPOCHS = {"sms_spam": ["hparams.epochs=4"], "spoken_digits": ["hparams.epochs=12"]}


@pytest.fixture(autouse=True)
def data_sets(assets, tmp_path):
    for folder in (assets / "data").iterdir():
        (tmp_path / folder.name).symlink_to(folder)


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("adult", {"accuracy": 0.86, "auc": 0.92}, {}),
        ("housing", {"r2": 0.80}, {}),
        ("sms_spam", {"accuracy": 0.98}, {}),
        ("temperatures", {}, {"mae": 1.80}),
        ("bike_sharing", {}, {"mae": 34}),
        ("spoken_digits", {"accuracy": 0.95}, {}),
    ],
)
def test_an_example_reaches_its_figure_on_the_test_split(name, least, most):
    tpuexp(f"experiment={name}", *FEWER_EPOCHS.get(name, []), "out=run").succeeded()
    scores = result_of("run")["metrics"]["test"]
    assert all(scores[metric] >= bound for metric, bound in least.items()), scores
    assert all(scores[metric] <= bound for metric, bound in most.items()), scores


def test_cmudict_is_read_as_sequences():
    printed = tpuexp("prepare", "experiment=cmudict").succeeded().out
    assert "39,000 train, 1,000 validation, 2,000 test" in printed and "of 39 tokens" in printed


def test_titanic_gives_a_valid_submission():
    tpuexp("experiment=titanic", "out=run").succeeded()
    tpuexp("predict", "run", "titanic/test.csv", "-o", "submission.csv").succeeded()
    rows, passengers = rows_of("submission.csv"), rows_of("titanic/test.csv")
    assert list(rows[0]) == ["PassengerId", "Survived"]
    assert [row["PassengerId"] for row in rows] == [row["PassengerId"] for row in passengers]
    assert {row["Survived"] for row in rows} == {"0", "1"}

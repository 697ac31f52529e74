"""A sweep searches what the command asked for."""

from contextlib import suppress

import pytest

from commands import QUICK, composed, planned, states_of, tpuexp, trials_of
from made_tables import save_table, table
from studies import opened, spend

WIDTH, DROPOUT = "model.width", "hparams.dropout"
GRID = ("model=mlp", f"{WIDTH}=range(1, 47)", f"{DROPOUT}=range(0, 0.4, 0.05)")  # 368 points


@pytest.fixture(autouse=True)
def quick_workers(request):
    with suppress(pytest.FixtureLookupError):  # so that these can be run on an older tpuexp
        request.getfixturevalue("worker_thread")


@pytest.fixture
def data():
    names = ("x", "z", "größe [cm]", "owner's age", "${seed}")
    rows = [
        {name: (row * (n + 2)) % 7 + 0.5 for n, name in enumerate(names)} | {"y": "ab"[row % 2]}
        for row in range(60)
    ]
    return table(save_table("t.csv", rows), "y")


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("problem.inputs=[x],[x,z]", [["x"], ["x", "z"]]),
        ("problem.inputs=[x, z], [z]", [["x", "z"], ["z"]]),
        ("problem.inputs=x,[x,z],null", ["x", ["x", "z"], None]),
        ("problem.ignore=[],[größe [cm],owner's age]", [[], ["größe [cm]", "owner's age"]]),
        ("problem.inputs=choice([x],[größe [cm]])", [["x"], ["größe [cm]"]]),
        ("problem.inputs=['x'],[${seed}]", [["x"], ["${seed}"]]),
        ("search.space.problem.inputs=[x],[x,z]", [["x"], ["x", "z"]]),
    ],
)
def test_several_lists_of_columns_are_a_trial_each(data, argument, values):
    (plan,) = planned(*data, argument)
    assert plan.space.keys == [argument.partition("=")[0].removeprefix("search.space.")]
    assert [list(point.values()) for point in plan.space.points()] == [[v] for v in values]


@pytest.mark.slow
def test_each_list_of_columns_is_trained_on(data):
    tpuexp(*data, *QUICK, "problem.inputs=[x],[x,z]", "out=sweep", "-m").succeeded()
    assert [trial["problem.inputs"] for trial in trials_of("sweep")] == ["[x]", "[x,z]"]
    assert states_of("sweep") == ["complete"] * 2


def test_several_lists_are_never_taken_for_one(data):
    tpuexp(*data, "problem.inputs=[x],[x,z]").refused("Add -m")
    tpuexp(*data, "problem.inputs=[x],[x,z]]", "-m").refused("brackets")
    tpuexp(*data, "problem.inputs=[[x],[x,z]]", "-m").refused("problem.inputs cannot be")


def test_a_list_of_lists_is_one_value(data):
    model = composed(*data, "model=wide_deep", "model.crosses=[[x,z],[x,owner's age]]")
    assert model.experiment.model.crosses == [["x", "z"], ["x", "owner's age"]]


def bowl(params):
    loss = ((params[WIDTH] - 30) / 46) ** 2 + ((params[DROPOUT] - 0.25) / 0.4) ** 2
    return {"accuracy": 1 - loss, "loss": loss}


def upside_down(params):
    return {"accuracy": bowl(params)["loss"], "loss": bowl(params)["accuracy"]}


def points_of(records):
    return [(record.params[WIDTH], record.params[DROPOUT]) for record in records]


@pytest.mark.slow
def test_tpe_on_a_grid_follows_the_scores():
    searched = []
    for objective in (bowl, upside_down):
        with opened(
            *GRID, "search.sampler=tpe", "search.trials=10", folder=objective.__name__
        ) as s:
            searched.append(spend(s, objective))
    towards, away = (sum(bowl(r.params)["loss"] for r in records[6:]) for records in searched)
    assert towards < away
    assert [len(set(points_of(records))) for records in searched] == [10, 10]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("search.sampler=tpe search.trials=10", "10 of the grid's 368 points, sampled by tpe"),
        ("search.sampler=tpe search.timeout=60", "sampled by tpe"),
        ("search.sampler=random search.target=0.9", "sampled at random"),
        ("search.trials=10", "sampled at random"),
        ("search.sampler=tpe", "a grid of 368 points"),
        (
            "search.sampler=cmaes search.trials=9 hparams.optimizer=sgd,adam",
            "draws hparams.optimizer at random",
        ),
    ],
)
def test_a_sweep_says_how_it_takes_a_grids_points(arguments, words):
    (plan,) = planned(*GRID, *arguments.split())
    assert words in plan.describe()


@pytest.mark.parametrize(
    ("arguments", "states"),
    [
        (
            "hparams.prune.sparsity=0.8 hparams.prune.pattern=two_of_four,magnitude",
            ["complete", "infeasible"],
        ),
        pytest.param(
            "hparams.prune.start=0.7 hparams.prune.end=0.5,0.9",
            ["complete", "infeasible"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "model=cnn hparams.conv_widths=[4,4] model.depth=1,2,3",
            ["complete", "infeasible", "infeasible"],
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_an_invalid_combination_is_one_infeasible_trial(arguments, states):
    tpuexp(*QUICK, *arguments.split(), "out=sweep", "-m").succeeded()
    assert sorted(states_of("sweep")) == states


def test_a_default_that_no_trial_has_need_not_be_valid(data):
    (plan,) = planned(*data, "model=ft_transformer", "model.heads=7", "model.width=20,28")
    assert plan.space.points() == [{WIDTH: 20}, {WIDTH: 28}]


def test_a_combination_that_every_trial_has_is_refused():
    invalid = ("hparams.prune.sparsity=0.8", "hparams.prune.pattern=two_of_four")
    tpuexp(*invalid, f"{DROPOUT}=0,0.1", "-m").refused("sparsity of 0.5")

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuexp.search.space import Interval, parse_space

from commands import planned, tpuexp, write

DEFAULT = ["learning_rate", "weight_decay", "dropout", "label_smoothing"]
OWN = "search: {space: {model: {width: 'choice(4, 8)'}}}\n"


def domain(entry, hint=float):
    return parse_space({"key": entry}, {"key": hint}, {}).parameters[0].domain


@pytest.mark.parametrize(
    ("file", "arguments", "keys"),
    [
        ("", "", DEFAULT),
        ("", "hparams.dropout=0.2", [key for key in DEFAULT if key != "dropout"]),
        ("hparams: {learning_rate: 0.1}", "", DEFAULT[1:]),
        ("", "model.width=4,8", ["width"]),
        ("", "search.space.model.width=choice(4,8)", ["width"]),
        ("", "model.width=4,8 search=default", [*DEFAULT, "width"]),
        ("", "search=default search.space.hparams.learning_rate=null", DEFAULT[1:]),
        (OWN, "", ["width"]),
        (OWN, "search=default", [*DEFAULT, "width"]),
        (OWN, "model.width=4", []),
        ("", "model=resnet hparams=fine_tune_all", DEFAULT[:3]),
        ("", "search=optimizers hparams.optimizer=adam", DEFAULT),
    ],
)
def test_which_space_is_searched(file, arguments, keys):
    write("mine.yaml", file or "seed: 0")
    (plan,) = planned("experiment=mine.yaml", *arguments.split())
    assert sorted(key.rpartition(".")[2] for key in plan.space.keys) == sorted(keys)


@pytest.mark.parametrize(
    ("entry", "hint", "expected"),
    [
        ("range(0, 0.3, 0.1)", float, (0.0, 0.1, 0.2)),
        ("range(0.1, 0.4, 0.1)", float, (0.1, 0.2, 0.3)),
        ("range(8, 2, -2)", int, (4, 6, 8)),
        ("1,2,2", int, (1, 2)),
        ("choice(a, '1')", str, ("a", "1")),
        (["a", "b, c"], str, ("a", "b, c")),
        ("[1,2],[3]", list[int], ([1, 2], [3])),
    ],
)
def test_choices(entry, hint, expected):
    assert domain(entry, hint).values == expected


def test_an_interval_is_whole_where_the_key_or_the_user_says_so():
    assert domain("interval(1, 4)", int).is_whole and domain("int(interval(1, 4))").is_whole
    assert not domain("interval(1, 4)").is_whole
    assert domain("tag(reverse_log, interval(0.9, 0.999))") == Interval(0.9, 0.999, "reverse_log")


@given(
    st.integers(1, 50),
    st.integers(1, 50),
    st.integers(1, 9),
    st.sampled_from([1, 0.1, 0.25, 1e-4]),
    st.sampled_from(["range({}, {}, {})", "tag(log, interval({}, {}))", "choice({}, {}, {})"]),
)
def test_a_saved_space_reads_back_the_same(start, length, step, unit, form):
    hint = type(unit)
    first = domain(form.format(*(round(n * unit, 9) for n in (start, start + length, step))), hint)
    assert domain(str(first), hint) == first


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ("problem.split_seed=1,2", "cannot be swept"),
        ("problem.validation_fraction=0.1,0.2", "cannot be swept"),
        ("trainer.xla=true,false", "cannot be swept"),
        ("seed=interval(1,9)", "replicates"),
        ("hparams.dropout=0.1,1.5", "below 1"),
        ("hparams.dropout=interval(0.5,0.1)", "from low to high"),
        ("hparams.dropout=tag(log,interval(0,0.5))", "above 0"),
        ("hparams.dropout=tag(lg,interval(0.1,0.5))", "Did you mean log?"),
        ("hparams.dropout=interval(0.1", "Cannot read"),
        ("hparams.optimizer=interval(0,1)", "adam or adamw"),
        ("hparams.epochs=range(1,9999999999)", "Use an interval"),
        ("search.sampler=grid", "choices and ranges"),
        ("search.storage=postgresql://host/db", "out="),
        ("search.metric=[accuracy,parameters] search.pruner=median", "one goal"),
        ("search.start_from=nowhere", "not a sweep folder"),
    ],
)
def test_a_space_that_cannot_work_is_refused(sweep, words):
    tpuexp(*sweep.split(), "-m").refused(words)

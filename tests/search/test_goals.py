from hypothesis import given
from hypothesis import strategies as st

from tpuexp.runs.result import TrialRecord
from tpuexp.search.goals import Goals

GOALS = Goals(
    {"accuracy": "maximize", "parameters": "minimize"}, ("accuracy", "maximize"), {}, None
)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), unique=True))
def test_the_front_is_the_trials_that_no_other_beats_on_every_goal(points):
    trials = [
        TrialRecord(number, "complete", {}, {"accuracy": accuracy, "parameters": size, "loss": 1})
        for number, (accuracy, size) in enumerate(points)
    ]
    unbeaten = {
        p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)
    }
    assert {points[trial.number] for trial in GOALS.pareto_front(trials)} == unbeaten

"""What a study suggests: a wider range for a key whose best value lies at an end of it."""

import math
from collections.abc import Iterator
from typing import Any

from tpuexp.config.experiment import Experiment
from tpuexp.config.keys import assign
from tpuexp.core.errors import UserError
from tpuexp.report.advice import Advice, advice_for_run
from tpuexp.report.facts import StudyFacts
from tpuexp.report.text import setting
from tpuexp.search.space import Choices, Interval

_FEWEST_TRIALS = 6


def advice_for_study(study: StudyFacts) -> list[Advice]:
    def is_new(advice: Advice) -> bool:
        keys = {word.partition("=")[0] for word in advice.overrides if word != "-m"}
        return not keys <= study.space.keys()

    best = study.best_run
    return [*_at_the_edge(study), *filter(is_new, advice_for_run(best) if best else ())]


def place_of(value: Any, domain: Interval | Choices) -> float:
    """From 0 to 1, on the domain's own scale."""
    if isinstance(domain, Choices):
        values = ordered(domain)
        return values.index(value) / (len(values) - 1) if values[1:] else 0.5
    low, high = domain.low, domain.high
    if domain.scale == "linear":
        return float((value - low) / (high - low))
    if domain.scale == "log":
        return math.log(value / low) / math.log(high / low)
    return 1 - math.log((low + high - value) / low) / math.log(high / low)


def ordered(domain: Choices) -> list[Any]:
    return sorted(domain.values) if _are_numbers(domain) else list(domain.values)


def _at_the_edge(study: StudyFacts) -> Iterator[Advice]:
    if edges := list(_edges(study)):
        # Sweeps on a command line replace the default space, so the other keys go along.
        space = {k: d for k, d in study.space.items() if all(k in t.params for t in study.ranked)}
        space |= {key: wider for key, _, wider in edges}
        told = " ".join(text for _, text, _ in edges)
        yield Advice(
            "At the edge", f"{told} Search beyond:", tuple(f"{k}={d}" for k, d in space.items())
        )


def _edges(study: StudyFacts) -> Iterator[tuple[str, str, Interval | Choices]]:
    for key, domain in study.space.items():
        ranked = [trial for trial in study.ranked if key in trial.params]
        is_grid = isinstance(domain, Choices)
        if isinstance(domain, Choices) and not (_are_numbers(domain) and len(domain.values) > 2):
            continue
        if len(ranked) < (3 if is_grid else _FEWEST_TRIALS) or ranked[0] is not study.ranked[0]:
            continue
        places = [place_of(trial.params[key], domain) for trial in ranked]
        is_high = places[0] > 0.5
        distances = [abs(is_high - place) for place in places]
        # With several keys, one trial is often near some end by chance. A trend is not.
        is_trend = is_grid or max(distances[:3]) <= 0.25
        scores = [trial.measures[study.metric] for trial in ranked]
        is_tied = any(s == scores[0] for s, d in zip(scores, distances, strict=True) if d > 0.25)
        if distances[0] <= 0.07 and is_trend and not is_tied:
            best, end = setting(ranked[0].params[key]), "upper" if is_high else "lower"
            if wider := _widened(study, key, domain, is_high=is_high):
                yield key, f"The best {key}, {best}, lies at the {end} end of its range.", wider


def _widened(
    study: StudyFacts, key: str, domain: Interval | Choices, *, is_high: bool
) -> Interval | Choices | None:
    """None if the key takes no value beyond that end."""
    values = ordered(domain) if isinstance(domain, Choices) else [domain.low, domain.high]
    end, inner = (values[-1], values[-2]) if is_high else values[:2]
    if isinstance(domain, Choices):
        steps = [end * end / inner] if end > 0 and inner > 0 and domain.step is None else []
        steps += [2 * end - inner]
    elif domain.scale == "linear":
        steps = [end + (end - inner) / part for part in (2, 4, 10)]
        steps += [0] * (end > 0 and not is_high)
    else:
        steps = [end * factor if is_high else end / factor for factor in (10, 2)]
    for step in steps:
        beyond = round(step) if isinstance(end, int) else float(f"{step:.3g}")
        if beyond != end and _is_allowed(study, key, beyond):
            if isinstance(domain, Choices):
                return Choices(tuple(sorted((inner, end, beyond))))
            return Interval(min(inner, beyond), max(inner, beyond), domain.scale)
    return None


def _is_allowed(study: StudyFacts, key: str, value: float) -> bool:
    config = study.folder.read_config()
    assign(config, key, value)
    try:
        Experiment.from_config(config)
    except UserError:
        return False
    return True


def _are_numbers(domain: Choices) -> bool:
    return all(type(value) in (int, float) for value in domain.values)

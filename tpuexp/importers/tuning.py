"""Imports a tuning job's config, of AI Platform or of Vertex AI, as a search."""

from collections.abc import Mapping
from typing import Any

from tpuexp.catalog.lookup import OUTPUT, entries, find
from tpuexp.cloud.parameter_names import bare
from tpuexp.core.errors import ConfigError, UserError, some
from tpuexp.importers.draft import Draft, NotCarried, Rule, apply, within
from tpuexp.importers.settings import Keys, Setting, settings_of, word_of
from tpuexp.importers.tuning_parameters import Parameters

NAME = "Vertex AI or AI Platform tuning"
SIGNS = ("trainingInput", "studySpec", "training_input", "study_spec")

# Google reads both maxTrials and max_trials, so fields go by their bare names.
_OLD, _NEW = "traininginput.hyperparameters", "studyspec"
_LISTS = (f"{_OLD}.params", f"{_NEW}.parameters")
_SAMPLER = Rule(
    "sampler",
    same={"GRID_SEARCH": "grid", "RANDOM_SEARCH": "random"},
    near={"ALGORITHM_UNSPECIFIED": "tpe"},
)
_RULES = within(
    ("search",),
    {
        **dict.fromkeys((f"{_OLD}.maxtrials", "maxtrialcount"), Rule("trials")),
        **dict.fromkeys((f"{_OLD}.maxparalleltrials", "paralleltrialcount"), Rule("workers")),
        **dict.fromkeys((f"{_OLD}.maxfailedtrials", "maxfailedtrialcount"), Rule("max_failures")),
        **dict.fromkeys((f"{_OLD}.algorithm", f"{_NEW}.algorithm"), _SAMPLER),
        f"{_OLD}.enabletrialearlystopping": Rule(
            "pruner", same={False: "none"}, near={True: "median"}
        ),
    },
)
_STOPPING = tuple(
    f"{_NEW}.{kind}stoppingspec" for kind in ("medianautomated", "decaycurve", "convexautomated")
)
_METRICS = {"acc": "accuracy", "top1accuracy": "accuracy", "rocauc": "auc", "f1score": "f1"}


def convert(config: dict[str, Any], names: Mapping[str, str]) -> Draft:
    """`names` has our key for a parameter, or our name for a metric, where the user gave one."""
    draft = Draft(NAME, list(settings_of(config, _is_whole)))
    given = {_field(setting.keys): setting for setting in draft.settings}
    lists = [given[field] for field in _LISTS if field in given]
    if not lists or not isinstance(lists[0].value, list) or not lists[0].value:
        raise UserError(
            "This config tunes nothing.",
            "Expected a list under trainingInput.hyperparameters.params or studySpec.parameters.",
        )
    apply(_RULES, given, draft)
    parameters = Parameters(draft, names)
    parameters.carry(lists[0])
    known = [*parameters.names, *_carry_goals(given, names, draft)]
    for name in names.keys() - known:
        raise ConfigError.unknown("name for --map", name, known)
    if not draft.get(("search", "space")):
        reasons = [f"  {s.label}: {draft.reasons[s]}" for s in parameters.settings]
        raise UserError("No parameter can be carried over:", *reasons[:8])
    if parameters.unmapped:
        draft.advice.append(
            f"Which key is {some(parameters.unmapped)}? Add --map {parameters.unmapped[0]}=KEY,"
            " with a KEY such as hparams.dropout."
        )
    _carry_stopping(given, draft)
    _explain(given, draft)
    return draft


def _field(keys: Keys) -> str:
    return ".".join(bare(str(key)) for key in keys)


def _is_whole(keys: Keys) -> bool:
    return _field(keys) in (*_LISTS, *_STOPPING)


def _carry_goals(given: Mapping[str, Setting], names: Mapping[str, str], draft: Draft) -> list[str]:
    """Returns their names for the metrics."""
    pairs = [(given.get(f"{_OLD}.hyperparametermetrictag"), given.get(f"{_OLD}.goal"))]
    pairs += [
        (setting, given.get(field.removesuffix("metricid") + "goal"))
        for field, setting in given.items()
        if field.startswith(f"{_NEW}.metrics.") and field.endswith(".metricid")
    ]
    goals = []
    for metric, goal in pairs:
        with draft.carrying(metric, goal):
            if not metric:
                raise NotCarried("no metric is named, so the problem's own is the goal")
            name, direction = _metric(str(metric.value), names)
            if direction != ("minimize" if word_of(goal) == "MINIMIZE" else "maximize"):
                raise NotCarried(f"we can only {direction} {name}")
            goals.append(name)
    if goals:
        draft.put(("search", "metric"), goals if len(goals) > 1 else goals[0])
    return [str(metric.value) for metric, _ in pairs if metric]


def _metric(theirs: str, names: Mapping[str, str]) -> tuple[str, str]:
    directions = {"loss": "minimize"}
    for output in entries(OUTPUT):
        directions |= find(OUTPUT, output).metrics
    if ours := names.get(theirs):
        if (name := ours.rpartition("/")[2]) not in directions:
            raise ConfigError.unknown("metric", name, directions)
        return ours, directions[name]
    word = bare(theirs.rpartition("/")[2])
    for prefix in ("validation", "val", "eval"):
        word = word.removeprefix(prefix)
    for name, direction in directions.items():
        if bare(name) == _METRICS.get(word, word):
            return name, direction
    raise NotCarried(f"we have no such metric; name ours with --map {theirs}=METRIC")


def _carry_stopping(given: Mapping[str, Setting], draft: Draft) -> None:
    for setting in filter(None, map(given.get, _STOPPING)):
        with draft.carrying(setting):
            draft.take(("search", "pruner"), "median")
            draft.changes[setting] = "the nearest is pruner: median, by epochs"


def _explain(given: Mapping[str, Setting], draft: Draft) -> None:
    for field, setting in given.items():
        if setting in draft.carried:
            if field.endswith(("maxparalleltrials", "paralleltrialcount")) and setting.value > 1:
                draft.changes[setting] = "as processes on one machine; a TPU takes search.workers=1"
        elif field.endswith("resumepreviousjobid"):
            draft.reasons[setting] = "search.start_from takes an earlier sweep of tpuexp's"
        elif field.endswith("measurementselectiontype"):
            with draft.carrying(setting):
                if word_of(setting) != "BEST_MEASUREMENT":
                    raise NotCarried("a trial scores as its best epoch")
        elif field.startswith(("traininginput.", "trialjobspec.")) and not field.startswith(_OLD):
            draft.reasons[setting] = "`tpuexp submit vertex` sets up the job"

"""Imports the config of an AI Platform or Vertex AI tuning job as a search."""

from collections.abc import Mapping

from tpuexp.catalog.lookup import OUTPUT, entries, find
from tpuexp.cloud.vertex_trial import normalize_name
from tpuexp.core.errors import ConfigError, UserError, some
from tpuexp.importers.draft import Draft, Rule, Unsupported, in_section
from tpuexp.importers.settings import Keys, Setting, flatten_config, string_value
from tpuexp.importers.tuning_parameters import ParameterConverter
from tpuexp.typing import JsonObject

NAME = "Vertex AI or AI Platform tuning"
MARKER_KEYS = ("trainingInput", "studySpec", "training_input", "study_spec")
SHAPE = "studySpec or trainingInput"

# Google reads both maxTrials and max_trials, so fields are compared in lower case without `_`.
_LEGACY, _VERTEX = "traininginput.hyperparameters", "studyspec"  # AI Platform's, and Vertex AI's
_LISTS = (f"{_LEGACY}.params", f"{_VERTEX}.parameters")
_SAMPLER = Rule(
    "sampler",
    same={"GRID_SEARCH": "grid", "RANDOM_SEARCH": "random"},
    near={"ALGORITHM_UNSPECIFIED": "tpe"},
)
_RULES = in_section(
    ("search",),
    {
        **dict.fromkeys((f"{_LEGACY}.maxtrials", "maxtrialcount"), Rule("trials")),
        **dict.fromkeys((f"{_LEGACY}.maxparalleltrials", "paralleltrialcount"), Rule("workers")),
        **dict.fromkeys(
            (f"{_LEGACY}.maxfailedtrials", "maxfailedtrialcount"), Rule("max_failures")
        ),
        **dict.fromkeys((f"{_LEGACY}.algorithm", f"{_VERTEX}.algorithm"), _SAMPLER),
        f"{_LEGACY}.enabletrialearlystopping": Rule(
            "pruner", same={False: "none"}, near={True: "median"}
        ),
    },
)
_STOPPING = tuple(
    f"{_VERTEX}.{kind}stoppingspec" for kind in ("medianautomated", "decaycurve", "convexautomated")
)
_METRICS = {"acc": "accuracy", "top1accuracy": "accuracy", "rocauc": "auc", "f1score": "f1"}


def convert(config: JsonObject, names: Mapping[str, str]) -> Draft:
    """`names` maps parameters to our keys and metrics to our metrics, as the user has asked."""
    draft = Draft(NAME, list(flatten_config(config, _is_leaf)))
    given = {_field(setting.keys): setting for setting in draft.settings}
    lists = [given[field] for field in _LISTS if field in given]
    if not lists or not isinstance(lists[0].value, list) or not lists[0].value:
        raise UserError(
            "This config tunes nothing.",
            "Expected a list under trainingInput.hyperparameters.params or studySpec.parameters.",
        )
    draft.apply(_RULES, given)
    parameters = ParameterConverter(draft, names)
    parameters.convert(lists[0])
    known = [*parameters.names, *_convert_goals(given, names, draft)]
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
    for setting in filter(None, map(given.get, _STOPPING)):
        with draft.converting(setting):
            draft.put_validated(("search", "pruner"), "median")
            draft.changes[setting] = "the nearest is pruner: median, by epochs"
    _explain_the_rest(given, draft)
    return draft


def _field(keys: Keys) -> str:
    return ".".join(normalize_name(str(key)) for key in keys)


def _is_leaf(keys: Keys) -> bool:
    return _field(keys) in (*_LISTS, *_STOPPING)


def _convert_goals(
    given: Mapping[str, Setting], names: Mapping[str, str], draft: Draft
) -> list[str]:
    """Set `search.metric`, and return the names that the config has for its metrics."""
    pairs = [(given.get(f"{_LEGACY}.hyperparametermetrictag"), given.get(f"{_LEGACY}.goal"))]
    pairs += [
        (setting, given.get(field.removesuffix("metricid") + "goal"))
        for field, setting in given.items()
        if field.startswith(f"{_VERTEX}.metrics.") and field.endswith(".metricid")
    ]
    goals = []
    for metric, goal in pairs:
        with draft.converting(metric, goal):
            if not metric:
                raise Unsupported("no metric is named, so the problem's default metric is used")
            name, direction = _translate_metric(str(metric.value), names)
            if direction != ("minimize" if string_value(goal) == "MINIMIZE" else "maximize"):
                raise Unsupported(f"tpuexp can only {direction} {name}")
            goals.append(name)
    if goals:
        draft.put(("search", "metric"), goals if len(goals) > 1 else goals[0])
    return [str(metric.value) for metric, _ in pairs if metric]


def _translate_metric(theirs: str, names: Mapping[str, str]) -> tuple[str, str]:
    directions = {"loss": "minimize"}
    for output in entries(OUTPUT):
        directions |= find(OUTPUT, output).metrics
    if ours := names.get(theirs):
        if (name := ours.rpartition("/")[2]) not in directions:
            raise ConfigError.unknown("metric", name, directions)
        return ours, directions[name]
    word = normalize_name(theirs.rpartition("/")[2])
    for prefix in ("validation", "val", "eval"):
        word = word.removeprefix(prefix)
    for name, direction in directions.items():
        if normalize_name(name) == _METRICS.get(word, word):
            return name, direction
    raise Unsupported(f"tpuexp has no such metric; name one with --map {theirs}=METRIC")


def _explain_the_rest(given: Mapping[str, Setting], draft: Draft) -> None:
    for field, setting in given.items():
        if setting in draft.converted:
            if field.endswith(("maxparalleltrials", "paralleltrialcount")) and setting.value > 1:
                draft.changes[setting] = "as processes on one machine; a TPU takes search.workers=1"
        elif field.endswith("resumepreviousjobid"):
            draft.reasons[setting] = "search.start_from takes an earlier tpuexp sweep"
        elif field.endswith("measurementselectiontype"):
            with draft.converting(setting):
                if string_value(setting) != "BEST_MEASUREMENT":
                    raise Unsupported("a trial's score is that of its best epoch")
        elif field.startswith(("traininginput.", "trialjobspec.")) and not field.startswith(
            _LEGACY
        ):
            draft.reasons[setting] = "`tpuexp submit vertex` sets up the job"

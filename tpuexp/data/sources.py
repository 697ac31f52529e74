"""Opens a problem's data, and makes the `auto` choices that depend on its feature types."""

from dataclasses import replace

from tpuexp.catalog.feature import Features
from tpuexp.catalog.lookup import find
from tpuexp.catalog.problem import Problem, Source
from tpuexp.config.composition import Composition
from tpuexp.config.experiment import OUT, check_model_accepts, entry_from_config
from tpuexp.config.features import apply_feature_settings
from tpuexp.config.hydra_app import AUTO
from tpuexp.config.validation import check_value
from tpuexp.core.context import timed
from tpuexp.data.cache import path_or_url
from tpuexp.runs.earlier import KEY, kept_features
from tpuexp.runs.folder import Folder

# The default sets that have been replaced, with which a run of version 0.1 must still resume.
_FIRST_RELEASE_HPARAMS = {"tabular_auto": "tabular"}
# The keys that built-in sets have gained since, with the values that such a run trained with.
_FIRST_RELEASE_VALUES = {"max_backbone_rate": None, "layer_decay": 1.0}


def open_source(problem: Problem) -> Source:
    """Open the problem's data, with `problem.features` applied to its features."""
    with timed("preparing"):
        source = problem.open()
    return replace(source, features=apply_feature_settings(problem, source.features))


def problem_to_open(problem: Problem, initial_weights: str | None) -> Problem:
    """Return the problem, set to read its data as the run that it starts from did."""
    earlier = kept_features(problem, initial_weights)
    return problem.continuing(earlier) if earlier else problem


def declared_features(problem: Problem) -> Features:
    """Return the problem's features without statistics. A table is read to infer their types."""
    return apply_feature_settings(problem, problem.declared())


def resolve_auto(composition: Composition, *, trains_here: bool = False) -> Composition:
    """Replace `model=auto` and `hparams=auto` by choices that suit the data, and validate it all.

    `search=auto` is left for a sweep to resolve. Only with `trains_here` is an `out` in a bucket
    opened, since a dry run or a submission needs no access to it.
    """
    if "://" not in (composition.out or "") or (trains_here and not composition.launcher):
        composition = _with_stored_values(composition)
    with composition.annotating_errors():
        features = declared_features(_problem_of(composition))
        name = composition.config.get("model", {}).get("name")
        if name and (delegate := find("model", str(name)).delegate(features)):
            composition = replace(composition.with_choice("model", delegate), is_model_chosen=True)
    with composition.annotating_errors():
        model = entry_from_config("model", composition.config.get("model"))
    check_model_accepts(model, features)
    if composition.choices["hparams"] == AUTO:
        hparams = model.default_hparams(features)
        if composition.config["problem"].get("data_rules") == 1:
            hparams = _FIRST_RELEASE_HPARAMS.get(hparams, hparams)
        composition = composition.with_choice("hparams", hparams)
    if composition.config["problem"].get("data_rules") == 1:
        composition = _without_later_defaults(composition)
    _ = composition.experiment, composition.search, composition.out  # reading each validates it
    return composition


def _without_later_defaults(composition: Composition) -> Composition:
    for name, value in _FIRST_RELEASE_VALUES.items():
        key = f"hparams.{name}"
        is_typed = key in composition.overrides.typed
        if not is_typed and composition.config["hparams"].get(name, value) != value:
            composition = composition.with_value(key, value)
    return composition


def _problem_of(composition: Composition) -> Problem:
    problem: Problem = entry_from_config("problem", composition.config["problem"])
    given = composition.config.get("hparams", {}).get("initial_weights")
    return problem_to_open(problem, check_value(OUT, given, KEY))


def _with_stored_values(composition: Composition) -> Composition:
    """Take what the command leaves out from the folder in `out`.

    That is `problem.data_rules`, so that its first command still resumes it, and its tags.
    """
    if not composition.out:
        return composition
    try:
        out = path_or_url(composition.out)
        folders = [Folder(path) for path in (out, *out.glob("studies/*"))]
        configs = [folder.read_config() for folder in folders if folder.has_config]
    except OSError:  # opening `out` for writing will say what is wrong with it
        return composition
    stored = next((config for config in configs if "problem" in config), None)
    if stored is None:
        return composition
    given, config = composition.overrides.fixed, composition.config
    rules = stored["problem"]["data_rules"]
    if "problem.data_rules" not in given and rules != config["problem"].get("data_rules"):
        composition = composition.with_value("problem.data_rules", rules)
    if "tags" not in given and stored.get("tags") and not config.get("tags"):
        composition = composition.with_value("tags", stored["tags"])
    return composition

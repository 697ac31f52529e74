"""Turns an experiment's data into TFRecord shards in the cache, or finds them there."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tpuexp.catalog.feature import Feature, Features
from tpuexp.catalog.problem import Problem, Source
from tpuexp.config.experiment import Experiment
from tpuexp.core.context import timed
from tpuexp.core.errors import UserError, some
from tpuexp.core.events import notify
from tpuexp.data.budget import keep_to_budget
from tpuexp.data.cache import CacheEntry, build_lock, digest_of
from tpuexp.data.continuing import (
    ContinuedSource,
    continued,
    report_additions,
    warn_of_other_scales,
    warn_of_refitting,
)
from tpuexp.data.shards import Prepared, load_prepared, shards_entry
from tpuexp.data.sources import open_source, problem_to_open
from tpuexp.runs.earlier import earlier_model, has_members, kept_features

RemoteWriter = Callable[[CacheEntry, Sequence[int]], None]
"""Has other machines write the parts with these numbers."""
ClusterWriter = Callable[[Experiment, CacheEntry, Sequence[int]], None]
"""Has a cluster write the parts with these numbers, by calling `write_parts` on its machines."""

_FOLDS_IN_TIME = (
    "Folds in time are for comparing settings. Most of them lack the recent examples, so their "
    "mean may predict poorly. Train the model that you will use without problem.folds."
)
_SKIPPED_SHOWN = 5
_FEATURES_SHOWN = 16
_LONGEST_NAME = 32


class DataContext:
    """What one command's calls of `prepare` share, so each problem is opened and reported once."""

    def __init__(self, cluster_writer: ClusterWriter | None = None) -> None:
        self.cluster_writer = cluster_writer
        self.prepared: dict[str, Prepared] = {}
        self._sources: dict[str, Source] = {}

    def source(self, experiment: Experiment, earlier: Features | None = None) -> Source:
        """Open the experiment's data, unless it is open already.

        `earlier` stands in for the features of the run in `hparams.initial_weights`.
        """
        problem, hparams = experiment.problem, experiment.hparams
        name = f"{experiment.data_name} {problem.metric} {hparams.initial_weights}"
        if name not in self._sources:
            self._sources[name] = _open(experiment, earlier)
        return self._sources[name]

    def adapted_source(self, experiment: Experiment, earlier: Features | None = None) -> Source:
        """Return the source whose shards the experiment trains on."""
        source = experiment.adapted(self.source(experiment, earlier))
        problem, initial_weights = experiment.problem, experiment.hparams.initial_weights
        if earlier:
            return continued(source, problem, earlier)
        if not (initial_weights and (earlier := kept_features(problem, initial_weights))):
            return source
        kept, run = continued(source, problem, earlier), earlier_model(initial_weights).run
        if run and run.manifest["data"]["key"] == shards_key(problem, source):
            # It is that run's own data, whose shards and features the cache may still hold.
            settings = kept.features.network_settings()
            return replace(source, features=source.features.with_settings(settings))
        return kept


def _open(experiment: Experiment, earlier: Features | None) -> Source:
    problem = experiment.problem
    if earlier:
        return open_source(problem.continuing(earlier))
    return open_source(problem_to_open(problem, experiment.hparams.initial_weights))


def prepare(
    experiment: Experiment, context: DataContext | None = None, earlier: Features | None = None
) -> Prepared:
    """Return the shards that the experiment trains on, and tell the user what they hold.

    `earlier` stands in for the features of the run in `hparams.initial_weights`, which may be gone.
    """
    context = context or DataContext()
    source = context.adapted_source(experiment, earlier)
    key = shards_key(experiment.problem, source)
    if key not in context.prepared:
        notify(f"Data: {source.description}")
        remote = partial(context.cluster_writer, experiment) if context.cluster_writer else None
        with timed("preparing"):
            prepared = cached_shards(experiment.problem, source, remote)
        _check_has_labels(prepared, source)
        counts = _describe_examples(prepared, source)
        notify("\n".join([f"Examples: {counts}", *_feature_lines(prepared.features)]))
        if prepared.folds and source.folding == "time":
            notify(_FOLDS_IN_TIME, warning=True)
        if isinstance(source, ContinuedSource):
            report_additions(prepared.features, source.earlier)
            if experiment.hparams.initial_weights and not earlier:
                warn_of_other_scales(prepared, experiment.hparams.initial_weights)
        elif experiment.hparams.initial_weights:
            warn_of_refitting(prepared.features, experiment.hparams.initial_weights)
        context.prepared[key] = prepared
    return context.prepared[key].with_settings(source.features.network_settings())


def with_extra_inputs(experiment: Experiment, prepared: Prepared, features: Features) -> Prepared:
    """Return the experiment's examples for a saved model with these `features`.

    One of several members may have inputs that the shards lack, and then gets shards of its own.
    """
    stored = prepared.features.inputs
    if has_members(experiment) and not all(
        name in stored and stored[name]._shared_with(own) for name, own in features.inputs.items()
    ):
        source = replace(open_source(experiment.problem), features=features)
        with timed("preparing"):
            prepared = cached_shards(experiment.problem, source)
    return prepared.with_features(features)


def _describe_examples(prepared: Prepared, source: Source) -> str:
    counts = {name: f"{n:,} {name}" for name, n in prepared.examples.items() if n}
    if prepared.folds:
        how = {"group": " of whole groups", "time": ", each validated on a later period"}
        folds = f"{len(prepared.folds)} folds{how.get(source.folding, '')}"
        counts["train"] = f"{prepared.examples['train']:,} in {folds}"
        del counts["validation"]
    return ", ".join(counts.values())


def _check_has_labels(prepared: Prepared, source: Source) -> None:
    for fold in prepared.folds:
        _check_has_labels(fold, source)
    for name, verb in (("train", "train"), ("validation", "validate")):
        split = prepared.splits.get(name)
        empty = [o for o, n in split.missing_labels.items() if n == split.examples] if split else []
        if split and split.labelled and not empty:
            continue
        wanted = f"examples with {some(empty)}" if empty else "labelled examples"
        lines = [f"There are no {wanted} to {verb} on in {source.description}."]
        if name == "validation":
            lines.append(f"{prepared.how_to_validate_more}, or add data.")
        raise UserError(*lines)


def shards_key(problem: Problem, source: Source) -> str:
    """Return the cache key of the shards: a digest of everything that they depend on."""
    settings = problem.to_config()
    del settings["metric"], settings["train_on_validation"]  # neither changes a shard
    del settings["features"]  # the source's features hold the ones that matter
    if problem.data_rules == 1:  # the shards of releases that lacked this key are still valid
        del settings["data_rules"]
    if problem.folds is None:
        del settings["folds"]
    versions = [entry.version for entry in (problem, *source.features.all.values())]
    features = source.features.to_config(with_network=False)
    # Targets are checked as they are written, so shards that were not checked will not do.
    domains = [(name, f._domain()) for name, f in source.features.outputs.items() if f._domain()]
    return digest_of(source.fingerprint, settings, features, versions, *domains)


def cached_shards(problem: Problem, source: Source, remote: RemoteWriter | None = None) -> Prepared:
    """Return the shards of any source, writing them first if the cache lacks them."""
    for remark in source.remarks:
        notify(remark)
    for warning in source.warnings:
        notify(warning, warning=True)
    key = shards_key(problem, source)
    prepared = load_prepared(key)
    if prepared is None:
        from tpuexp.data.writing import write_shards

        entry = shards_entry(key)
        with build_lock(entry.folder):
            if load_prepared(key) is None:
                write_shards(entry, source, problem, remote)
        keep_to_budget()
        prepared = load_prepared(key)
        assert prepared is not None
    _report_skipped(prepared)
    _report_unseen(prepared)
    return prepared.with_settings(source.features.network_settings())


def _feature_lines(features: Features) -> list[str]:
    rows = [*_feature_rows("in", features.inputs), *_feature_rows("out", features.outputs)]
    name_width = min(max(len(name) for _, name, _, _ in rows), _LONGEST_NAME)
    type_width = max(len(kind) for _, _, kind, _ in rows)
    return [
        f"  {role:<3}  {name:<{name_width}}  {kind:<{type_width}}  {description}".rstrip()
        for role, name, kind, description in rows
    ]


def _feature_rows(role: str, features: Mapping[str, Feature]) -> list[tuple[str, str, str, str]]:
    """Return a row for each feature. Of many features, those of one type share a row."""
    if len(features) <= _FEATURES_SHOWN:
        return [(role, name, own.name, own.describe()) for name, own in features.items()]
    by_type = defaultdict(list)
    for name, feature in features.items():
        by_type[feature.name].append(name)
    return [
        (role, names[0], kind, features[names[0]].describe())
        if len(names) == 1
        else (role, f"{len(names):,} columns", kind, some([n[:_LONGEST_NAME] for n in names], 4))
        for kind, names in by_type.items()
    ]


def _report_unseen(prepared: Prepared) -> None:
    for split in prepared.splits.values():
        for output, labels in split.unseen_labels.items():
            shown = some([label[:_LONGEST_NAME] for label in labels])
            text = f"Training never saw these values of {output}, so they are scored as mistakes"
            notify(f"{text}: {shown}", warning=True)


def _report_skipped(prepared: Prepared) -> None:
    if not prepared.skipped:
        return
    shown = prepared.skipped_examples[:_SKIPPED_SHOWN]
    noun = "examples" if prepared.skipped > 1 else "example"
    lines = [f"Skipped {prepared.skipped:,} unusable {noun}:"]
    lines += [f"  {example}: {reason}" for example, reason in shown]
    if prepared.skipped > len(shown):
        manifest = shards_entry(prepared.key).folder / "manifest.json"
        lines.append(f"  and {prepared.skipped - len(shown):,} more; see {manifest}")
    notify("\n".join(lines), warning=True)

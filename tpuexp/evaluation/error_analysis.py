"""Finds what a model gets wrong on a split, with the inputs of its worst mistakes."""

import base64
import io
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, islice

import numpy as np
from PIL import Image

from tpuexp.catalog.feature import Feature, Stored
from tpuexp.data.cache import path_or_url
from tpuexp.data.records import framed_records, parse_record
from tpuexp.data.shards import Split, record_key
from tpuexp.evaluation.accumulators import PredictionRows, accumulator_for
from tpuexp.evaluation.scoring import BatchPredictions
from tpuexp.typing import JsonObject

_MAX_OUTPUTS = 12
_MAX_INPUTS = 40
_MAX_IMAGES = 3
_MAX_TEXT_LENGTH = 400
_THUMBNAIL_SIDE = 160

_Record = Mapping[str, Sequence[Stored]]


def analyze_errors(batches: Iterable[BatchPredictions], split: Split) -> dict[str, JsonObject]:
    """Return the error analysis of each output, as a run stores it in findings.json."""
    outputs = islice(split.features.outputs.items(), _MAX_OUTPUTS)
    accumulators = {name: accumulator_for(feature, split.examples) for name, feature in outputs}
    start = 0
    for batch in batches:
        positions = start + np.arange(len(batch.ids))
        start += len(batch.ids)
        for name, accumulator in accumulators.items():
            labelled = batch.has_label(name)
            if labelled.any():
                rows = PredictionRows(
                    positions=positions[labelled],
                    ids=list(compress(batch.ids, labelled)),
                    targets=batch.targets[name][labelled],
                    scores=batch.scores[name][labelled],
                    losses=batch.losses[name][labelled],
                )
                accumulator.update(rows)
    analyses = {name: accumulator.result() for name, accumulator in accumulators.items()}
    _add_stored_values(analyses, split)
    return analyses


def _add_stored_values(analyses: dict[str, JsonObject], split: Split) -> None:
    """Add inputs and labels from the shards, since a batch may hold only a backbone's output."""
    examples = [
        (name, example)
        for name, analysis in analyses.items()
        for example in (*analysis["mistakes"], *analysis.get("samples", ()))
    ]
    records = dict(_records_at(split, {example["position"] for _, example in examples}))
    inputs = {position: _display_inputs(record, split) for position, record in records.items()}
    for name, example in examples:
        position = example.pop("position")
        truth = _display(split.features.outputs[name], records[position][record_key(name)][0])
        example.setdefault("truth", truth if isinstance(truth, str) else None)
        example["predicted"] = example["predicted"][:_MAX_TEXT_LENGTH]
        example["inputs"] = inputs[position]
    for analysis in analyses.values():
        if analysis["kind"] == "other":  # These were ranked by loss, which right answers have too.
            analysis["mistakes"] = [e for e in analysis["mistakes"] if e["truth"] != e["predicted"]]


def _records_at(split: Split, positions: Collection[int]) -> Iterator[tuple[int, _Record]]:
    records = chain.from_iterable(framed_records(path_or_url(file)) for file in split.files)
    for position, record in enumerate(islice(records, max(positions, default=-1) + 1)):
        if position in positions:
            yield position, parse_record(record)


def _display_inputs(record: _Record, split: Split) -> JsonObject:
    shown: JsonObject = {}
    for name, feature in islice(split.features.inputs.items(), _MAX_INPUTS):
        value = _display(feature, record[record_key(name)][0])
        images = sum(isinstance(earlier, dict) for earlier in shown.values())
        if isinstance(value, str) or (value and images < _MAX_IMAGES):
            shown[name] = value
    return shown


def _display(feature: Feature, stored: Stored) -> str | dict[str, str] | None:
    """Return a stored value as text, as an encoded thumbnail, or as None to leave it out."""
    value = feature.shown(stored)
    if not isinstance(value, np.ndarray):
        return None if value is None else str(value)[:_MAX_TEXT_LENGTH]
    image = Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
    kind = "png" if max(image.size) <= 64 else "jpeg"
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    content = io.BytesIO()
    image.save(content, kind)
    return {"kind": kind, "base64": base64.b64encode(content.getvalue()).decode()}

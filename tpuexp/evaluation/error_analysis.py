"""What a model gets wrong, from one pass that carries ids, labels and predictions together."""

import base64
import io
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, compress, islice
from typing import Any

import numpy as np
from PIL import Image

from tpuexp.catalog.feature import Feature
from tpuexp.data.cache import path_or_url
from tpuexp.data.records import framed_records, values_of
from tpuexp.data.shards import Split, record_key
from tpuexp.evaluation.accumulators import PredictionRows, tally_for
from tpuexp.evaluation.scoring import Outcomes

_MOST_OUTPUTS = 12
_MOST_INPUTS = 40
_MOST_PICTURES = 3
_LONGEST_TEXT = 400
_THUMBNAIL = 160


def findings_of(batches: Iterable[Outcomes], split: Split) -> dict[str, Any]:
    """By output, in JSON's types."""
    outputs = dict(islice(split.features.outputs.items(), _MOST_OUTPUTS))
    tallies = {name: tally_for(feature, split.examples) for name, feature in outputs.items()}
    start = 0
    for batch in batches:
        positions = np.arange(start, start := start + len(batch.ids))
        for name, tally in tallies.items():
            if (known := batch.known.get(name, positions >= 0)).any():
                values = batch.targets[name], batch.scores[name], batch.losses[name]
                ids = list(compress(batch.ids, known))
                tally.update(
                    PredictionRows(positions[known], ids, *(each[known] for each in values))
                )
    findings = {name: tally.result() for name, tally in tallies.items()}
    _add_values(findings, split)
    return findings


def _add_values(findings: dict[str, Any], split: Split) -> None:
    """From the shards, since a batch may hold only what a frozen backbone made of them."""
    examples = [
        (name, example)
        for name, found in findings.items()
        for example in (*found["mistakes"], *found.get("samples", ()))
    ]
    records = dict(_records_at(split, {example["position"] for _, example in examples}))
    inputs = {position: _inputs(record, split) for position, record in records.items()}
    for name, example in examples:
        position = example.pop("position")
        truth = _shown(split.features.outputs[name], records[position][record_key(name)][0])
        example.setdefault("truth", truth if isinstance(truth, str) else None)
        example["predicted"] = example["predicted"][:_LONGEST_TEXT]
        example["inputs"] = inputs[position]
    for found in findings.values():
        if found["kind"] == "other":  # a right answer has a loss too
            found["mistakes"] = [e for e in found["mistakes"] if e["truth"] != e["predicted"]]


def _records_at(split: Split, positions: Collection[int]) -> Iterator[tuple[int, Any]]:
    records = chain.from_iterable(framed_records(path_or_url(file)) for file in split.files)
    for position, record in enumerate(islice(records, max(positions, default=-1) + 1)):
        if position in positions:
            yield position, values_of(record)


def _inputs(record: Any, split: Split) -> dict[str, Any]:
    shown: dict[str, Any] = {}
    for name, feature in islice(split.features.inputs.items(), _MOST_INPUTS):
        value = _shown(feature, record[record_key(name)][0])
        pictures = sum(isinstance(earlier, dict) for earlier in shown.values())
        if isinstance(value, str) or (value and pictures < _MOST_PICTURES):
            shown[name] = value
    return shown


def _shown(feature: Feature, stored: Any) -> str | dict[str, str] | None:
    value = feature.shown(stored)
    if not isinstance(value, np.ndarray):
        return None if value is None else str(value)[:_LONGEST_TEXT]
    picture, content = (
        Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value),
        io.BytesIO(),
    )
    kind = "png" if max(picture.size) <= 64 else "jpeg"
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(content, kind)
    return {"kind": kind, "base64": base64.b64encode(content.getvalue()).decode()}

"""Hands a peer the very examples that a run of tpuexp trained and validated on."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from tpuexp import read_tfrecord
from tpuexp.data.shards import ID_KEY, Split
from tpuexp.deploy.run_data import own_split
from tpuexp.runs.sweep_folder import open_run
from tpuexp.training import runtime


def ids(folder: Path) -> dict[str, list[str]]:
    return {
        name: [row[ID_KEY][0].decode() for f in split.files for row in read_tfrecord(Path(f))]
        for name, split in _splits(folder).items()
    }


def write_photo_lists(folder: Path, root: Path, file: Path) -> None:
    lists = {name: [str(root / photo) for photo in own] for name, own in ids(folder).items()}
    file.write_text(json.dumps(lists))


def write_arrays(folder: Path, file: Path) -> None:
    """By the names of the saved model's inputs."""
    runtime.load_tensorflow()
    import keras

    from tpuexp.data.batches import EvaluationBatches

    model = keras.saving.load_model(folder / "out" / "model.keras", compile=False)
    arrays: dict[str, Any] = {}
    for name, split in _splits(folder).items():
        (batch,) = EvaluationBatches(split, split.examples)
        columns = list(split.features.inputs)
        for layer in model.input:
            arrays[f"{name}/{layer}"] = batch.tensors["inputs"][columns[int(layer.split("_")[1])]]
        (arrays[f"{name}/target"],) = batch.tensors["targets"].values()
    np.savez(file, **arrays)


def _splits(folder: Path) -> dict[str, Split]:
    os.environ["TPUEXP_CACHE"] = str(folder / "cache")
    return {name: own_split(open_run(folder / "out"), name) for name in ("train", "validation")}

"""Records a model's features in its `.keras` file, so that a copy of the file can be started from.

They go into Keras's own metadata. With one more member, Keras would unpack the file at each load.
"""

import json
import shutil
from pathlib import Path
from zipfile import ZipFile

from tpuexp.catalog.feature import Features, features_from_config
from tpuexp.core import atomic
from tpuexp.runs.damage import check_model

_METADATA, _KEY = "metadata.json", "tpuexp_features"


def record_features(model_file: Path, features: Features) -> None:
    with (
        atomic.replacing(model_file) as scratch,
        ZipFile(model_file) as saved,
        ZipFile(scratch, "w") as copy,
    ):
        for name in saved.namelist():
            if name == _METADATA:
                metadata = json.loads(saved.read(name)) | {_KEY: features.to_config()}
                copy.writestr(name, json.dumps(metadata))
            else:
                with saved.open(name) as old, copy.open(name, "w", force_zip64=True) as new:
                    shutil.copyfileobj(old, new)


def recorded_features(model_file: Path) -> Features | None:
    check_model(model_file)
    with ZipFile(model_file) as saved:
        metadata = json.loads(saved.read(_METADATA)) if _METADATA in saved.namelist() else {}
    return features_from_config(metadata[_KEY]) if _KEY in metadata else None

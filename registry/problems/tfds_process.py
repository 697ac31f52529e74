"""The process that asks TensorFlow Datasets to describe or prepare a data set."""

import re
from collections.abc import Iterable, Iterator
from functools import partialmethod
from pathlib import Path
from typing import Any

import requests
import tensorflow_datasets as tfds
from tensorflow_datasets.core import visibility
from tensorflow_datasets.core.download import downloader
from tensorflow_datasets.core.features import FeatureConnector
from tensorflow_datasets.core.utils import gcs_utils

from tpuexp import ConfigError, UserError
from tpuexp.typing import JsonObject

from ..features.image.image import DEFAULT_SIZE

_CONNECT_AND_STALL_SECONDS = (5, 60)
_MAX_RATE = 16_000


def main(request: tuple[str, str, str]) -> JsonObject:
    dataset, data_dir, action = request  # the action is "describe" or "prepare"
    _limit_requests()
    try:
        builder = tfds.builder(dataset, data_dir=data_dir or None, try_gcs=False)
        if action == "prepare":
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        return _description(builder)
    except tfds.core.DatasetNotFoundError as error:
        root = Path(data_dir or tfds.core.utils.file_utils.get_default_data_dir())
        local = [path.name for path in root.glob("*/") if path.name != "downloads"]
        known = [*local, *tfds.list_builders(with_community_datasets=False)]
        raise ConfigError.unknown("data set", dataset, known, "problem.dataset") from error
    except requests.RequestException as error:
        url = getattr(error.request, "url", None) or "its source"
        raise UserError(
            f"Cannot download {dataset} from {url} ({type(error).__name__}).",
            "Check the network, or give a folder that has it prepared as problem.data_dir.",
        ) from error
    except Exception as error:  # each data set's own code runs here
        lines = [line.strip()[:300] for line in str(error).splitlines() if line.strip()]
        shown = lines if len(lines) <= 7 else [*lines[:3], "...", *lines[-3:]]
        raise UserError(f"TensorFlow Datasets cannot {action} {dataset}:", *shown) from error


def _limit_requests() -> None:
    """Make TFDS contact only a data set's own source, and give up on it soon."""
    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    downloader.MAX_RETRIES = 1
    session: Any = requests.Session
    session.request = partialmethod(session.request, timeout=_CONNECT_AND_STALL_SECONDS)


def _description(builder: tfds.core.DatasetBuilder) -> JsonObject:
    info, splits = builder.info, {}
    if builder.is_prepared():
        if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
            raise ValueError(f"It is prepared as {info.file_format.value}, and not as tfrecord.")
        splits = {name: list(map(str, split.filepaths)) for name, split in info.splits.items()}
    leaves = list(_leaves("", info.features, 0))
    return {
        "name": info.full_name,
        "folder": str(builder.data_dir),
        "splits": splits,
        "supervised": [_names(side) for side in (info.supervised_keys or ((), ()))[:2]],
        "types": {key: _settings(feature, depth) for key, feature, depth in leaves},
        "codings": {key: coding for key, feature, _ in leaves if (coding := _coding(feature))},
    }


def _names(keys: object) -> list[str]:
    if isinstance(keys, str):
        return [keys]
    if isinstance(keys, dict):
        keys = keys.values()
    return [name for key in keys for name in _names(key)] if isinstance(keys, Iterable) else []


def _leaves(
    key: str, feature: FeatureConnector, depth: int
) -> Iterator[tuple[str, FeatureConnector, int]]:
    """Yield each feature with its key in a record, and how many lists it is nested in."""
    if isinstance(feature, tfds.features.FeaturesDict):
        for name, member in feature.items():
            yield from _leaves(f"{key}/{name}".lstrip("/"), member, depth)
    elif type(feature) is tfds.features.Sequence:
        yield from _leaves(key, feature.feature, depth + 1)
    else:
        yield key, feature, depth


def _settings(feature: FeatureConnector, depth: int) -> JsonObject:
    """Return the matching feature settings, or {} for what no type takes, such as a video."""
    kinds = tfds.features
    if isinstance(feature, kinds.ClassLabel) and depth < 2:
        if depth:
            return {"type": "set"}
        return {"type": "binary" if feature.num_classes == 2 else "category"}
    if isinstance(feature, kinds.Image) and not depth:
        height, width, channels = feature.shape
        size = min(max(height or DEFAULT_SIZE, width or DEFAULT_SIZE, 4), DEFAULT_SIZE)
        return {"type": "image", "size": size, "channels": 1 if channels == 1 else 3}
    if isinstance(feature, kinds.Audio) and not depth and len(feature.shape) == 1:
        return {"type": "audio", "sample_rate": min(feature.sample_rate or _MAX_RATE, _MAX_RATE)}
    if type(feature) not in (kinds.Tensor, kinds.Scalar, kinds.Text):
        return {}
    shape, dtype = (None,) * depth + tuple(feature.shape), str(feature.np_dtype)
    if feature._encoded_to_bytes or (None in shape and len(shape) > 1):
        return {}
    if re.search("str|object|bytes", dtype):
        return {"type": "sequence" if shape else "text"}
    if not shape:
        return {"type": "binary" if "bool" in dtype else "number"}
    return {"type": "timeseries" if None in shape else "vector"}


def _coding(feature: FeatureConnector) -> JsonObject:
    if isinstance(feature, tfds.features.ClassLabel) and feature.num_classes:
        return {"names": feature.names}
    if isinstance(feature, tfds.features.Audio) and feature.sample_rate:
        return {"rate": feature.sample_rate}
    return {}

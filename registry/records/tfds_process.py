"""The process that asks TensorFlow Datasets to describe or prepare a data set."""

import re
from collections.abc import Iterator
from functools import partialmethod
from pathlib import Path
from typing import Any

import requests
import tensorflow_datasets as tfds
from tensorflow_datasets.core import visibility
from tensorflow_datasets.core.download import downloader
from tensorflow_datasets.core.utils import gcs_utils

from tpuexp import ConfigError, UserError

from ..features.image.image import DEFAULT_SIZE

Settings = dict[str, Any]

_CONNECT_AND_STALL_SECONDS = (5, 60)
_HIGHEST_RATE = 16_000


def main(request: tuple[str, str, str]) -> dict[str, Any]:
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
        told = lines if len(lines) <= 7 else [*lines[:3], "...", *lines[-3:]]
        raise UserError(f"TensorFlow Datasets cannot {action} {dataset}:", *told) from error


def _limit_requests() -> None:
    """Only a data set's own source is asked, and not for minutes on end."""
    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    downloader.MAX_RETRIES = 1
    session: Any = requests.Session
    session.request = partialmethod(session.request, timeout=_CONNECT_AND_STALL_SECONDS)


def _description(builder: Any) -> dict[str, Any]:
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


def _names(keys: Any) -> list[str]:
    if isinstance(keys, str):
        return [keys]
    members = keys.values() if isinstance(keys, dict) else keys or ()
    return [name for member in members for name in _names(member)]


def _leaves(key: str, feature: Any, depth: int) -> Iterator[tuple[str, Any, int]]:
    """Under their keys in a record, each with the number of lists that it lies in."""
    if isinstance(feature, tfds.features.FeaturesDict):
        for name, member in feature.items():
            yield from _leaves(f"{key}/{name}".lstrip("/"), member, depth)
    elif type(feature) is tfds.features.Sequence:
        yield from _leaves(key, feature.feature, depth + 1)
    else:
        yield key, feature, depth


def _settings(feature: Any, depth: int) -> Settings:
    """Empty for what no feature type takes, such as a video or lists of lists."""
    kinds = tfds.features
    if isinstance(feature, kinds.ClassLabel) and depth < 2:
        return {"type": "set" if depth else "binary" if feature.num_classes == 2 else "category"}
    if isinstance(feature, kinds.Image) and not depth:
        height, width, channels = feature.shape
        size = min(max(height or DEFAULT_SIZE, width or DEFAULT_SIZE, 4), DEFAULT_SIZE)
        return {"type": "image", "size": size, "channels": 1 if channels == 1 else 3}
    if isinstance(feature, kinds.Audio) and not depth and len(feature.shape) == 1:
        return {
            "type": "audio",
            "sample_rate": min(feature.sample_rate or _HIGHEST_RATE, _HIGHEST_RATE),
        }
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


def _coding(feature: Any) -> dict[str, Any]:
    if isinstance(feature, tfds.features.ClassLabel) and feature.num_classes:
        return {"names": feature.names}
    if isinstance(feature, tfds.features.Audio) and feature.sample_rate:
        return {"rate": feature.sample_rate}
    return {}

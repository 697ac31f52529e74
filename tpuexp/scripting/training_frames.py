"""Saves the data frames that `run` and `sweep` are given as Parquet files in the output folder.

From there, workers, a resumed run and a later `evaluate` read them as they read any table.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

import pyarrow as pa
from pyarrow import parquet

from tpuexp.config.composition import Composition
from tpuexp.config.experiment import entry_from_config
from tpuexp.config.overrides import format_value
from tpuexp.core import atomic
from tpuexp.core.errors import ConfigError, UserError, disk_full, first_line
from tpuexp.data.cache import is_url, path_or_url
from tpuexp.runs.folder import output_folder
from tpuexp.runs.overwriting import FRAMES
from tpuexp.scripting.frames import Frame, index_columns, to_arrow

if TYPE_CHECKING:
    from upath import UPath

_SPLIT_OF_KEY = {
    "problem.path": "train",
    "problem.validation_path": "validation",
    "problem.test_path": "test",
}


@contextmanager
def saved_frames(
    frames: Mapping[str, Frame], composition: Composition, suffix: str
) -> Iterator[list[str]]:
    """Yield the overrides that train on the frames. A mistake leaves no copy of them behind."""
    for key in frames.keys() - _SPLIT_OF_KEY.keys():
        raise ConfigError(f"{key} takes no data frame. These do: {', '.join(_SPLIT_OF_KEY)}.")
    tables = {key: to_arrow(frame) for key, frame in frames.items()}
    problem = entry_from_config("problem", composition.config["problem"]).to_config()
    out, new_files = composition.out or "", list[Path]()
    opening = output_folder(out, f"{problem['name']}{suffix}")
    with nullcontext(path_or_url(out)) if "://" in out else opening as folder:
        overrides = [f"out={folder}"]
        if "problem.path" in frames:
            overrides += _implied(problem, frames["problem.path"], tables["problem.path"])
        try:
            for key, table in tables.items():
                file = _save(table, folder / FRAMES, _SPLIT_OF_KEY[key], new_files)
                overrides.append(f"{key}={file}")
            yield overrides
        except UserError:
            _discard(new_files, folder)
            raise


def _implied(problem: Mapping[str, object], frame: Frame, table: pa.Table) -> list[str]:
    """Return overrides for what a frame says and its file cannot, unless the config has them."""
    overrides, unset = [], {key for key, value in problem.items() if value is None}
    values = [value if isinstance(value, list) else [value] for value in problem.values()]
    ids = index_columns(frame)
    if ids and "id" in unset and not any(name in value for name in ids for value in values):
        overrides.append(f"problem.id={format_value(ids)}")
    # A frame's relative paths start in the working directory, and a file's in its own folder.
    cells = (cell for column in table.columns for cell in column.drop_null()[:1].to_pylist())
    paths = (cell for cell in cells if isinstance(cell, str) and not Path(cell).is_absolute())
    if "media_root" in unset and any(map(os.path.isfile, paths)):
        overrides.append(f"problem.media_root={Path.cwd()}")
    return overrides


def _save(table: pa.Table, folder: Path, split: str, new_files: list[Path]) -> Path:
    """Name the file by its content, so that other data never replaces that of a run."""
    try:
        with tempfile.TemporaryDirectory(prefix="tpuexp-") as scratch:
            parquet.write_table(table, draft := Path(scratch, "rows.parquet"))
            with draft.open("rb") as content:
                digest = hashlib.file_digest(content, "sha256").hexdigest()
            file = folder / f"{split}-{digest[:16]}.parquet"
            if not file.exists():
                new_files.append(file)
                target = cast("UPath", file if is_url(file) else path_or_url(f"file://{file}"))
                atomic.upload(draft, target.fs, target.path)
    except OSError as error:
        message = f"Cannot save the data frame in {folder}: {first_line(error)}"
        raise disk_full(error) or UserError(message, "Choose another out=.") from error
    return file


def _discard(files: list[Path], folder: Path) -> None:
    config = folder / "config.yaml"
    used = config.read_text(encoding="utf-8") if config.is_file() else ""
    with suppress(OSError):  # the folder has other frames
        for file in files:
            if file.name not in used:
                file.unlink(missing_ok=True)
        (folder / FRAMES).rmdir()

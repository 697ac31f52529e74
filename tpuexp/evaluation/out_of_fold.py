"""Writes `out_of_fold.csv`: each example as the model predicts it that never trained on it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tpuexp.catalog.feature import Features
from tpuexp.data.shards import POSITIONS_FILE, Prepared, shards_entry
from tpuexp.evaluation.prediction_columns import Columns, as_rows, prediction_columns
from tpuexp.evaluation.scoring import BatchPredictions
from tpuexp.runs.spreadsheet import write_csv

_ROWS_AT_ONCE = 4096


def write_out_of_fold(
    file: Path, data: Prepared, features: Features, validation: Iterable[BatchPredictions]
) -> None:
    """The file has the data's own order, while the validation split goes fold by fold."""
    parts = list(validation)
    ids = [example for part in parts for example in part.ids]
    scores = {n: np.concatenate([part.scores[n] for part in parts]) for n in features.outputs}
    positions = np.frombuffer((shards_entry(data.key).folder / POSITIONS_FILE).read_bytes(), "<i8")
    sizes = [fold.examples for fold in data.splits["validation"].folds]
    folds, order = np.repeat(np.arange(1, len(sizes) + 1), sizes), np.argsort(positions)

    def batches() -> Iterator[Columns]:
        for start in range(0, len(order), _ROWS_AT_ONCE):
            rows = order[start : start + _ROWS_AT_ONCE]
            own_ids, own = [ids[row] for row in rows], {n: s[rows] for n, s in scores.items()}
            columns = prediction_columns(features, own_ids, own, probabilities=True)
            added: Columns = {"fold": folds[rows].tolist()}
            if not features.id_columns:  # test rows and unusable ones leave gaps
                added["row"] = [example.removeprefix("row ") for example in own_ids]
            for name, values in added.items():
                while name in columns:
                    name += "_"
                columns[name] = values
            yield columns

    write_csv(file, as_rows(batches()))

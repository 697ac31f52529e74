"""LightGBM bagged over 5 folds: its defaults, or a greedy ensemble of random configs.

python tuned_lightgbm.py TRAIN TEST TARGET TASK CONFIGS OUT

With 0 CONFIGS it takes the defaults. OUT has the columns of `tpuexp predict --probabilities`.
"""

import sys
from collections.abc import Callable
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import loguniform, uniform
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import KFold, ParameterSampler, StratifiedKFold

Array = NDArray[Any]

FOLDS, MOST_ROUNDS, PATIENCE, GREEDY_STEPS = 5, 3000, 50, 25
SPACE = {
    "learning_rate": loguniform(0.02, 0.1),
    "num_leaves": [4, 8, 16, 31, 64, 128],
    "min_data_in_leaf": [2, 5, 10, 20, 50],
    "feature_fraction": uniform(0.4, 0.6),
    "bagging_fraction": uniform(0.7, 0.3),
    "bagging_freq": [1],
    "lambda_l2": loguniform(1e-3, 10),
    "extra_trees": [False, False, True],
}
ERRORS: dict[str, Callable[[Array, Array], float]] = {
    "binary": lambda truth, predicted: 1 - roc_auc_score(truth, predicted),
    "multiclass": log_loss,
    "regression": root_mean_squared_error,
}


def bagged(settings: dict[str, Any]) -> tuple[Array, Array]:
    """Return the out-of-fold predictions, and the folds' mean prediction of the test rows."""
    splitter = KFold if task == "regression" else StratifiedKFold
    held_out, predicted, on_test = [], [], []
    for fitted, held in splitter(FOLDS, shuffle=True, random_state=0).split(inputs, labels):
        booster = lightgbm.train(
            settings | objective | {"early_stopping_rounds": PATIENCE, "verbosity": -1},
            lightgbm.Dataset(inputs.iloc[fitted], labels[fitted]),
            MOST_ROUNDS,
            [lightgbm.Dataset(inputs.iloc[held], labels[held])],
        )
        held_out.append(held)
        predicted.append(np.asarray(booster.predict(inputs.iloc[held])))
        on_test.append(np.asarray(booster.predict(test_inputs)))
    return np.concatenate(predicted)[np.argsort(np.concatenate(held_out))], np.mean(on_test, axis=0)


def greedy_choice(out_of_fold: Array) -> list[int]:
    """Add the config that helps most, with replacement, and keep the best of these ensembles."""
    chosen: list[int] = []
    errors = []
    for _ in range(GREEDY_STEPS):
        total = out_of_fold[chosen].sum(axis=0)
        tried = [ERRORS[task](labels, (total + own) / (len(chosen) + 1)) for own in out_of_fold]
        chosen.append(int(np.argmin(tried)))
        errors.append(min(tried))
    return chosen[: int(np.argmin(errors)) + 1]


train_path, test_path, target, task, count, out = sys.argv[1:]
train, test = pd.read_csv(train_path), pd.read_csv(test_path)
both = pd.concat([train, test]).drop(columns=target)
both = both.astype(dict.fromkeys(both.select_dtypes(exclude=["number", "bool"]), "category"))
both.columns = [
    f"column_{number}" for number in range(both.shape[1])
]  # LightGBM refuses some names
inputs, test_inputs = both.iloc[: len(train)], both.iloc[len(train) :]
classes, codes = np.unique(train[target], return_inverse=True)
labels = train[target].to_numpy() if task == "regression" else codes
objective = {"objective": task, "num_class": len(classes) if task == "multiclass" else 1}

configs = list(ParameterSampler(SPACE, int(count), random_state=0)) or [{}]
out_of_fold, on_test = map(np.array, zip(*map(bagged, configs), strict=True))
mean = on_test[greedy_choice(out_of_fold)].mean(axis=0)
if task == "regression":
    pd.DataFrame({target: mean}).to_csv(out, index=False)
else:
    shares = np.column_stack([1 - mean, mean]) if task == "binary" else mean
    pd.DataFrame(shares, columns=[f"probability_{c}" for c in classes]).to_csv(out, index=False)

"""Lowers TensorFlow's steps to XLA on the CPU, whose list of ops stands in for a TPU's."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import tensorflow as tf

from tpuexp.cloud.steps import TRAIN, Steps, Uncompilable
from tpuexp.events import Task
from tpuexp.training.optimizers import Settings
from tpuexp.training.runners import compiled
from tpuexp.training.runtime import quietly
from tpuexp.training.tf_engine import TensorFlowEngine


def can_lower() -> bool:
    """The tensorflow-tpu build has no XLA for the CPU."""
    try:
        _lower(lambda value: value + 1, tf.TensorSpec([1]))
    except (tf.errors.OpError, ValueError):
        return False
    return True


def lower_steps(steps: Steps, rows: int, optimizer: str) -> list[str]:
    """For one replica, whose share of a batch is `rows`. Returns what was lowered."""
    train = partial(cast(TensorFlowEngine, steps.bench.engine).one_step, optimizer=optimizer)
    row = tf.TensorSpec([len(Settings._fields)])
    work: dict[str, tuple[Any, ...]] = {TRAIN: (train, steps.training_batch(rows), row)}
    work |= {name: (own.function, own.batch) for name, own in steps.passes(rows, 1).items()}
    for name, arguments in work.items():
        try:
            with Task(f"Lowering the {name}"):
                _lower(*arguments)
        except Exception as error:  # a plugin's layer may raise anything
            raise Uncompilable.of(name, error, steps.layers) from error
    return list(work)


def _lower(function: Callable[..., Any], *specs: Any) -> None:
    flat = tf.nest.flatten(specs)
    traced = compiled(lambda *parts: function(*tf.nest.pack_sequence_as(specs, parts)), True)
    with quietly():
        traced.experimental_get_compiler_ir(*flat)(stage="hlo_serialized")

"""Says which layer a TPU cannot take."""

import re
import traceback
from collections.abc import Iterable
from typing import Any

import keras

from tpuexp.core.errors import UserError, first_line

TRAIN, EVAL, BACKBONE = "train step", "eval step", "frozen backbone"


class Uncompilable(UserError):
    @classmethod
    def of(cls, what: str, error: BaseException, layers: Iterable[Any] = ()) -> "Uncompilable":
        text = str(error)
        layer = _layer_of_node(text, layers) or _layer_that_raised(error)
        op = re.search(r"on XLA_\w+: (\w+)", text)
        return cls(
            f"The {what} does not compile for a TPU.",
            _place(layer) + (f"XLA has no {op[1]} op." if op else _said(error)),
            "Use keras.ops with static shapes there, or move that work into the feature's parse().",
        )

    @classmethod
    def in_a_run(cls, error: BaseException) -> "Uncompilable":
        """For what is raised before there is a step to compile."""
        place = _place(_layer_that_raised(error))
        return cls("The run would fail on a TPU.", f"{place}{type(error).__name__}: {_said(error)}")


def _place(layer: Any) -> str:
    return f"Layer {layer.name} ({type(layer).__name__}): " if layer else ""


def _said(error: BaseException) -> str:
    """Without the preamble and the escape codes that Keras adds."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    text = re.sub(r"^(Exception encountered when calling .*\s+)+", "", text)
    return first_line(ValueError(text or repr(error)))


def _layer_of_node(message: str, layers: Iterable[Any]) -> Any:
    """TensorFlow names the op's scopes, each a layer's name to which it may have added a number."""
    by_name = {layer.name: layer for layer in layers if not isinstance(layer, keras.Model)}
    node = re.search(r"\{\{node ([^}\s]+)", message)
    for scope in reversed(node[1].split("/")[:-1] if node else []):
        if layer := by_name.get(re.sub(r"_\d+$", "", scope)) or by_name.get(scope):
            return layer
    return None


def _layer_that_raised(error: BaseException | None) -> Any:
    while error is not None:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.Layer) and not isinstance(owner, keras.Model):
                return owner
        error = error.__cause__ or error.__context__
    return None

"""Turns a compiler's error into a message that names the layer which a TPU cannot run."""

import re
import traceback
from collections.abc import Iterable

import keras

from tpuexp.core.errors import UserError, first_line

TRAIN, EVAL, BACKBONE = "train step", "eval step", "frozen backbone"


class Uncompilable(UserError):
    @classmethod
    def of(
        cls, what: str, error: BaseException, layers: Iterable[keras.Layer] = ()
    ) -> "Uncompilable":
        text = str(error)
        layer = _layer_of_node(text, layers) or _layer_that_raised(error)
        op = re.search(r"on XLA_\w+: (\w+)", text)
        return cls(
            f"The {what} does not compile for a TPU.",
            _layer_prefix(layer) + (f"XLA has no {op[1]} op." if op else _message(error)),
            "Use keras.ops with static shapes there, or move that work into the feature's parse().",
        )

    @classmethod
    def in_a_run(cls, error: BaseException) -> "Uncompilable":
        """Describe an error that was raised before there was a step to compile."""
        cause = f"{type(error).__name__}: {_message(error)}"
        return cls("The run would fail on a TPU.", _layer_prefix(_layer_that_raised(error)) + cause)


def _layer_prefix(layer: keras.Layer | None) -> str:
    return f"Layer {layer.name} ({type(layer).__name__}): " if layer else ""


def _message(error: BaseException) -> str:
    """Return the error's first line, without the preamble and escape codes that Keras adds."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))
    text = re.sub(r"^(Exception encountered when calling .*\s+)+", "", text)
    return first_line(ValueError(text or repr(error)))


def _layer_of_node(message: str, layers: Iterable[keras.Layer]) -> keras.Layer | None:
    """Find the layer from the failed op's name scopes, which TensorFlow may have numbered."""
    by_name = {layer.name: layer for layer in layers if not isinstance(layer, keras.Model)}
    node = re.search(r"\{\{node ([^}\s]+)", message)
    for scope in reversed(node[1].split("/")[:-1] if node else []):
        if layer := by_name.get(re.sub(r"_\d+$", "", scope)) or by_name.get(scope):
            return layer
    return None


def _layer_that_raised(error: BaseException | None) -> keras.Layer | None:
    while error is not None:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.Layer) and not isinstance(owner, keras.Model):
                return owner
        error = error.__cause__ or error.__context__
    return None

"""An optimizer, a callback and learners, for the tests of those seams."""

import json

import numpy as np

import tpuexp


@tpuexp.register("scaled_sgd")
class ScaledSgd(tpuexp.Optimizer):
    """SGD without momentum, whose steps are scaled. Its state counts them."""

    scale: float = 1.0
    is_broken: bool = False

    def init(self, weights):
        return [np.zeros(())]

    def update(self, gradients, state, weights, hparams):
        rate = self.scale * hparams.learning_rate
        updated = [w - rate * g for w, g in zip(weights, gradients, strict=True)]
        return updated[::-1] if self.is_broken else updated, [state[0] + 1]


@tpuexp.register("journal")
class Journal(tpuexp.Callback):
    """Writes a line for each call."""

    file: str = "journal.jsonl"
    stop_after: int | None = None

    def on_start(self, run):
        self._write(run, "start", run.step)

    def on_epoch(self, run, metrics):
        self._write(run, "epoch", metrics["validation/loss"])
        if run.epoch == self.stop_after:
            run.stop("the journal is full")

    def on_end(self, run, result):
        self._write(run, "end", result["status"])

    def _write(self, run, *values):
        with (run.folder / self.file).open("a") as lines:
            lines.write(json.dumps(values) + "\n")


@tpuexp.register("least_squares")
class LeastSquares(tpuexp.Learner):
    """Ridge regression on an image's pixels."""

    alpha: float = 1.0
    columns: int | None = None

    def fit(self, data, run):
        import keras

        inputs, targets = data.arrays("train")
        pixels = inputs["image"].reshape(len(targets["label"]), -1) / 255
        gram = pixels.T @ pixels + self.alpha * np.eye(pixels.shape[1])
        kernel = np.linalg.solve(gram, pixels.T @ targets["label"])[:, : self.columns]
        dense = keras.layers.Dense(kernel.shape[1], use_bias=False)
        scores = dense(keras.layers.Flatten()(data.inputs["image"]))
        dense.set_weights([kernel / 255])
        return {"label": scores}

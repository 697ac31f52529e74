"""Prints the seconds that PyTorch and ONNX Runtime take for one photo, on a Hugging Face backbone.

    python benchmarks/peers/pytorch_backbone.py facebook/dinov2-small

It needs torch, transformers, onnxscript and onnxruntime, and not tpuexp.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnxruntime
import torch
import transformers

PHOTOS, SIDE, BATCH_SIZES = 64, 224, (1, 8, 32)


def seconds_per_photo(run: Callable[[torch.Tensor], object]) -> float:
    """Return the time at the best of the batch sizes."""
    times = []
    for size in BATCH_SIZES:
        batch = torch.rand(size, 3, SIDE, SIDE)
        run(batch)
        started = time.perf_counter()
        for _ in range(PHOTOS // size):
            run(batch)
        times.append((time.perf_counter() - started) / PHOTOS)
    return min(times)


def main(name: str) -> None:
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    model = transformers.AutoModel.from_pretrained(name).eval()
    with tempfile.TemporaryDirectory() as folder:
        file, example = Path(folder, "model.onnx"), torch.rand(2, 3, SIDE, SIDE)
        any_batch = [{0: torch.export.Dim.DYNAMIC}]
        torch.onnx.export(model, (example,), file, dynamic_shapes=any_batch, verbose=False)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = cores
        run = partial(onnxruntime.InferenceSession(file, options).run, None)
        times = {"ONNX Runtime": seconds_per_photo(lambda x: run({"pixel_values": x.numpy()}))}
    with torch.inference_mode():
        times["PyTorch"] = seconds_per_photo(model)
    print(json.dumps(times))


if __name__ == "__main__":
    main(sys.argv[1])

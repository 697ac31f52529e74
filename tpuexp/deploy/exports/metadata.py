"""The file beside an export: what its tensors are, and all that `serve` needs of the run."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from tpuexp.catalog.feature import Features, OutputFeature, features_from_config
from tpuexp.catalog.problem import Problem
from tpuexp.config.experiment import entry_from_config
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.runs.folder import read_json
from tpuexp.runs.identity import check_plugins, locations
from tpuexp.runs.result import FORMAT
from tpuexp.runs.run_folder import RunFolder

Format = Literal["savedmodel", "litert", "onnx"]
Holding = Literal["probabilities", "values", "scores"]


@dataclass
class Description:
    export: Format
    quantize: str | None
    inputs: dict[str, dict[str, Any]]
    """By feature: its `tensor`, `dtype` and `shape`, and its `preprocessing` unless it is raw."""
    outputs: dict[str, dict[str, Any]]
    """By feature: its `tensor`, what that `holds`, and its `decoding`."""
    problem: dict[str, Any]
    features: dict[str, Any]
    plugins: list[dict[str, str]]
    validation: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, run: RunFolder, export: Format, quantize: str | None) -> "Description":
        experiment, features = run.experiment(), run.features()
        tensors = tensor_names(features.all)
        paths = {key.removeprefix("problem.") for key in locations(experiment)}
        return cls(
            export,
            quantize,
            {
                name: {
                    "tensor": tensors[name],
                    "dtype": feature.dtype,
                    "shape": [1 if export == "litert" else None, *feature.shape],
                    "preprocessing": feature.explain(),
                }
                for name, feature in features.inputs.items()
            },
            {
                name: {
                    "tensor": tensors[name],
                    "holds": _holding(feature, quantize),
                    "decoding": feature.explain(),
                }
                for name, feature in features.outputs.items()
            },
            # An export is handed on, so it does not say where its data lay.
            {k: "/" if k in paths else v for k, v in experiment.problem.to_config().items()},
            features.to_config(),
            [plugin for plugin in run.manifest["plugins"] if plugin["kind"] not in _OF_TRAINING],
        )

    @classmethod
    def beside(cls, model: Path) -> "Description":
        file = description_file(model)
        if not file.is_file():
            raise UserError(
                f"{model} is neither a run, a sweep nor an export: there is no {file}.",
                "That file is written by `tpuexp export`, and must stay with the model.",
            )
        content = read_json(file)
        try:
            description = cls(**{key: content[key] for key in cls.__dataclass_fields__})
        except KeyError as error:
            raise UserError(f"{file} is damaged: it has no {error.args[0]}.") from error
        check_plugins(description.plugins, model)
        return description

    def write(self, model: Path) -> None:
        (file := description_file(model)).parent.mkdir(exist_ok=True)
        content = {"format": FORMAT, **asdict(self)}
        atomic.write_text(file, json.dumps(content, indent=1, ensure_ascii=False) + "\n")

    def restored(self) -> tuple[Problem, Features]:
        return entry_from_config("problem", self.problem), features_from_config(self.features)


_OF_TRAINING = ("model", "trainer")


def description_file(model: Path) -> Path:
    if model.is_dir():
        return model / "assets.extra" / "tpuexp.json"  # where a SavedModel may hold any file
    return model.with_name(f"{model.name}.json")


def tensor_names(names: Iterable[str]) -> dict[str, str]:
    """Each in the letters that every runtime keeps."""
    tensors: dict[str, str] = {}
    for name in names:
        tensor = re.sub("[^a-z0-9]+", "_", name.lower()).strip("_")
        tensor = tensor if tensor[:1].isalpha() else f"x{tensor}"
        while tensor in tensors.values():
            tensor += f"_{len(tensors)}"
        tensors[name] = tensor
    return tensors


def _holding(feature: OutputFeature, quantize: str | None) -> Holding:
    if type(feature).scores_of is OutputFeature.scores_of:
        return "scores"
    if type(feature).probabilities is not OutputFeature.probabilities:
        return "probabilities"
    # An int8 range includes zero, so prices near a million would all be one value.
    return "scores" if quantize == "int8" else "values"

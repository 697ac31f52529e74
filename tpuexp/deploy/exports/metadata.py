"""The JSON file beside an export. It describes the tensors, and has all that `serve` needs."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from tpuexp.catalog.feature import Features, OutputFeature, features_from_config
from tpuexp.catalog.problem import Problem
from tpuexp.config.experiment import entry_from_config
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.runs.folder import read_json
from tpuexp.runs.identity import check_plugins, locations
from tpuexp.runs.result import FORMAT
from tpuexp.runs.run_folder import RunFolder
from tpuexp.typing import JsonObject

Format = Literal["savedmodel", "litert", "onnx"]
OutputKind = Literal["probabilities", "values", "scores"]


@dataclass
class ExportMetadata:
    export: Format
    quantize: str | None
    inputs: dict[str, JsonObject]
    """By feature: its `tensor`, `dtype` and `shape`, and its `preprocessing` unless it is raw."""
    outputs: dict[str, JsonObject]
    """By feature: its `tensor`, what that `holds`, its `decoding` and any `threshold`."""
    problem: JsonObject
    features: JsonObject
    plugins: list[dict[str, str]]
    validation: JsonObject = field(default_factory=dict)

    @classmethod
    def from_run(cls, run: RunFolder, export: Format, quantize: str | None) -> "ExportMetadata":
        experiment, features = run.experiment(), run.features()
        tensors = tensor_names(features.all)
        paths = {key.removeprefix("problem.") for key in locations(experiment)}
        config = experiment.problem.to_config()
        problem = {key: value for key, value in config.items() if not key.endswith("query")}
        return cls(
            export,
            quantize,
            inputs={
                name: {
                    "tensor": tensors[name],
                    "dtype": feature.dtype,
                    "shape": [1 if export == "litert" else None, *feature.shape],
                    "preprocessing": feature.explain(),
                    **({"column": features.columns[name]} if name in features.columns else {}),
                }
                for name, feature in features.inputs.items()
            },
            outputs={
                name: {
                    "tensor": tensors[name],
                    "holds": _output_kind(feature, quantize),
                    "decoding": feature.explain(),
                    **({"threshold": feature._threshold} if feature._threshold else {}),
                }
                for name, feature in features.outputs.items()
            },
            # An export gets shared, so it must not reveal where its data was.
            problem={key: "/" if key in paths else value for key, value in problem.items()},
            features=features.to_config(),
            plugins=[p for p in run.manifest["plugins"] if p["kind"] not in ("model", "trainer")],
        )

    @classmethod
    def read(cls, model: Path) -> "ExportMetadata":
        file = metadata_file(model)
        if not file.is_file():
            raise UserError(
                f"{model} is neither a run, a sweep nor an export: there is no {file}.",
                "That file is written by `tpuexp export`, and must stay with the model.",
            )
        content = read_json(file)
        try:
            metadata = cls(**{key: content[key] for key in cls.__dataclass_fields__})
        except KeyError as error:
            raise UserError(f"{file} is damaged: it has no {error.args[0]}.") from error
        check_plugins(metadata.plugins, model)
        return metadata

    def write(self, model: Path) -> None:
        (file := metadata_file(model)).parent.mkdir(exist_ok=True)
        content = {"format": FORMAT, **asdict(self)}
        atomic.write_text(file, json.dumps(content, indent=1, ensure_ascii=False) + "\n")

    def problem_and_features(self) -> tuple[Problem, Features]:
        return entry_from_config("problem", self.problem), features_from_config(self.features)


def metadata_file(model: Path) -> Path:
    if model.is_dir():
        return model / "assets.extra" / "tpuexp.json"  # where a SavedModel may hold any file
    return model.with_name(f"{model.name}.json")


def tensor_names(names: Iterable[str]) -> dict[str, str]:
    """Map each feature name to a unique tensor name that every runtime accepts."""
    tensors: dict[str, str] = {}
    for name in names:
        tensor = re.sub("[^a-z0-9]+", "_", name.lower()).strip("_")
        tensor = tensor if tensor[:1].isalpha() else f"x{tensor}"
        while tensor in tensors.values():
            tensor += f"_{len(tensors)}"
        tensors[name] = tensor
    return tensors


def _output_kind(feature: OutputFeature, quantize: str | None) -> OutputKind:
    if type(feature).scores_of is OutputFeature.scores_of:
        return "scores"
    if type(feature).probabilities is not OutputFeature.probabilities:
        return "probabilities"
    # An int8 range includes zero, so prices near a million would all round to one value.
    return "scores" if quantize == "int8" else "values"

"""Finds or downloads a pretrained model's files, and imports the libraries that read them."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from tpuexp import ConfigError, Task, UserError, install_command
from tpuexp.typing import JsonObject

_KEY = "model.preset"
_EXTRA_MODULES = ("huggingface_hub", "keras_hub", "safetensors", "tokenizers")
_WEIGHTS, _TOKENIZER, _PIXELS = "model.safetensors", "tokenizer.json", "preprocessor_config.json"
_POOLING, _SENTENCES = "1_Pooling/config.json", "sentence_bert_config.json"
_NAME = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([\w.-]+))?", re.ASCII)
_TEXT = ("bert", "distilbert", "roberta", "xlm-roberta")
_IMAGE = ("vit", "dinov2")
_TIMM = ("resnet", "densenet", "efficientnet", "mobilenet", "csp", "dark", "vgg")
EXAMPLES = {
    "image": "hf://timm/resnet18.a1_in1k",
    "text": "hf://sentence-transformers/all-MiniLM-L6-v2",
}


def _check_installed() -> None:
    """It imports none of the modules, since keras-hub loads TensorFlow."""
    if not all(map(find_spec, _EXTRA_MODULES)):
        raise UserError(
            "model=hub needs the hub extra.", f"To install it: {install_command('hub')}"
        )


def import_extra(module: str) -> ModuleType:
    """Import a module of the hub extra, or tell the user how to install it."""
    _check_installed()
    try:
        return import_module(module)
    except ImportError as error:  # For example, Keras may be newer than keras-hub allows.
        raise UserError(
            f"{module} does not load: {str(error)[:200]}",
            f"To install it: {install_command('hub')}",
        ) from error


@dataclass(frozen=True)
class Preset:
    """A folder with a pretrained model's files, and what they say about its input."""

    name: str
    folder: Path

    @property
    def family(self) -> str:
        config = self._read("config.json")
        model_type, architecture = config.get("model_type"), str(config.get("architecture", ""))
        # keras-hub would load a config in Keras's own format as the class that it names.
        if "registered_name" not in config:
            if model_type in (*_TEXT, *_IMAGE):
                return str(model_type)
            if model_type is None and architecture.startswith(_TIMM):
                return "timm"
        raise ConfigError(
            f"{self.name} is {model_type or architecture or 'in a format'}, "
            "which model=hub does not take.",
            f"For text it takes {', '.join(_TEXT)}.",
            f"For images it takes {', '.join(_IMAGE)}, and timm's {', '.join(_TIMM)}.",
            key=_KEY,
        )

    @property
    def input_type(self) -> str:
        return "text" if self.family in _TEXT else "image"

    @property
    def tokenizer(self) -> bytes:
        return (self.folder / _TOKENIZER).read_bytes()

    @property
    def positions(self) -> int:
        limit = self._read("config.json")["max_position_embeddings"]
        if "roberta" in self.family:  # It reserves two positions for padding.
            limit -= 2
        return int(min(limit, self._read(_SENTENCES).get("max_seq_length") or limit))

    @property
    def pools_first_token(self) -> bool:
        return bool(self._read(_POOLING).get("pooling_mode_cls_token"))

    @property
    def pixel_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and deviation of each colour, for pixels from 0 to 1."""
        timm, own = self._read("config.json").get("pretrained_cfg", {}), self._read(_PIXELS)
        mean = timm.get("mean") or own.get("image_mean")
        deviation = timm.get("std") or own.get("image_std")
        if not mean or not deviation:
            raise ConfigError(f"{self.name} does not say how its pixels are scaled.", key=_KEY)
        return (mean, deviation) if own.get("do_normalize", True) else ([0.0] * 3, [1.0] * 3)

    @property
    def crop_side(self) -> int | None:
        size = self._read(_PIXELS).get("crop_size")
        return size.get("height") if isinstance(size, dict) else size

    def require(self, *files: str) -> None:
        for file in files:
            if not (self.folder / file).is_file():
                raise ConfigError(f"{self.name} has no {file}, which model=hub needs.", key=_KEY)

    def check_settings(self) -> None:
        self.require("config.json")
        if self.family != "timm":
            self.require(_TOKENIZER if self.input_type == "text" else _PIXELS)

    def _read(self, file: str) -> JsonObject:
        path = self.folder / file
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged: {error}") from error


def open_preset(name: str) -> Preset:
    """Find or download a preset. If Hugging Face's cache has it, no request is made."""
    _check_installed()
    if match := _NAME.fullmatch(name):
        folder = _download(name, match[1], match[2])
    elif "://" in name or not (folder := Path(name)).is_dir():
        raise ConfigError(
            f"model.preset takes hf://OWNER/NAME or a folder, and {name} is neither.",
            f"Such as {' or '.join(EXAMPLES.values())}.",
            key=_KEY,
        )
    preset = Preset(name, folder)
    preset.check_settings()
    preset.require(_WEIGHTS)
    return preset


def _download(name: str, repository: str, revision: str | None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    hub = import_extra("huggingface_hub")
    try:
        weights = hub.try_to_load_from_cache(repository, _WEIGHTS, revision=revision)
        if isinstance(weights, str):
            with suppress(ConfigError):  # another library may have fetched only some of the files
                Preset(name, Path(weights).parent).check_settings()
                return Path(weights).parent
        with Task(f"Downloading {name}"):
            settings = ["config.json", _TOKENIZER, _PIXELS, _POOLING, _SENTENCES]
            folder = Path(
                hub.snapshot_download(repository, revision=revision, allow_patterns=settings)
            )
            Preset(name, folder).check_settings()
            hub.snapshot_download(repository, revision=folder.name, allow_patterns=[_WEIGHTS])
        return folder
    except UserError:
        raise
    except Exception as error:  # The client and its HTTP library raise their own types.
        raise _download_error(name, error) from error


def _download_error(name: str, error: Exception) -> UserError:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) in (401, 403, 404):
        return ConfigError(
            f"Hugging Face has no model {name}, or none that you may read.",
            "Check its spelling. For a private or gated model, set HF_TOKEN.",
            key=_KEY,
        )
    cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
    return UserError(
        f"Cannot download {name}: {cause or type(error).__name__}",
        "Check the network, or give a folder with the model's files as model.preset.",
    )

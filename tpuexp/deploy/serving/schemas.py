"""The model's requests and answers, for OpenAPI and the metadata route."""

from collections.abc import Mapping
from typing import Any

from tpuexp.catalog.feature import Features

Schema = dict[str, Any]

_TEXT, _NUMBER = {"type": ["string", "null"]}, {"type": ["number", "null"]}
_RAW: dict[str | None, Schema] = {
    "file": {"type": "object", "properties": {"b64": {"type": "string", "format": "base64"}}},
    "text": _TEXT,
    "items": {"oneOf": [_TEXT, {"type": "array", "items": {"type": "string"}}]},
    "number": _NUMBER,
    "numbers": {"type": "array", "items": _NUMBER},
}


def predict_body(features: Features) -> Schema:
    fields = {name: _RAW[feature.raw_type] for name, feature in features.inputs.items()}
    columns = {name: _list_of(schema) for name, schema in fields.items()}
    forms = {"instances": _list_of(_object(fields))}, {"inputs": _object(columns)}
    return _body("application/json", {"oneOf": list(map(_object, forms))})


def upload_body(features: Features) -> Schema:
    fields = {
        name: {"type": "string"} | ({"format": "binary"} if feature.raw_type == "file" else {})
        for name, feature in features.inputs.items()
    }
    return _body("multipart/form-data", _object(fields))


def described(features: Features, labels: Mapping[str, list[str]]) -> Schema:
    inputs = {n: {"type": f.name, "takes": f.raw_type} for n, f in features.inputs.items()}
    outputs: Schema = {name: {"type": feature.name} for name, feature in features.outputs.items()}
    for name, own in labels.items():
        outputs[name]["probabilities_of"] = own
    return {"inputs": inputs, "outputs": outputs}


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list_of(schema: Schema) -> Schema:
    return {"type": "array", "items": schema}


def _body(media_type: str, schema: Schema) -> Schema:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}

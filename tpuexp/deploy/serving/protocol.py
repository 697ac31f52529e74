"""From a request's JSON to each example's values. No value is ever taken for a path or URL."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpuexp.catalog.feature import Features, InputFeature, UnusableValue
from tpuexp.core.errors import nearest

Fields = dict[str, Any]

WANTED = {
    "file": 'a file\'s content, as {"b64": "..."}',
    "text": "text",
    "items": "text, or a list of items",
    "number": "a number",
    "numbers": "a list of numbers",
}


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def examples_in(body: bytes, names: Sequence[str]) -> tuple[list[Any], bool]:
    """From either of TensorFlow Serving's forms, and whether that was the one by columns."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The body is not JSON: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise Refusal('The body must be an object with either "instances" or "inputs".')
    if request.get("signature_name") not in (None, "", "serving_default"):
        raise Refusal("signature_name: there is only serving_default.")
    key = "inputs" if "inputs" in request else "instances"
    examples = request[key]
    if key == "inputs" and isinstance(examples, dict):
        examples = _by_row(examples, names)
    if not (examples and isinstance(examples, list)):
        raise Refusal(f"{key} must be a list of one or more examples.")
    return examples, key == "inputs"


def fields_of(example: Any, names: Sequence[str], where: str) -> Fields:
    """With one input, the bare value will do. Other fields, such as ids, are passed over."""
    if not isinstance(example, dict) or (list(example) == ["b64"] and "b64" not in names):
        if len(names) > 1:
            raise Refusal(f"{where} must be an object with {names[0]} and the other inputs.")
        return {names[0]: example}
    _check_has(example, names, where)
    return example


def value_for(feature: InputFeature, value: Any) -> Any:
    """In the form that its `raw_type` names; None is a blank."""
    kind = feature.raw_type
    if isinstance(value, dict) and list(value) == ["b64"]:
        value = _decoded(value["b64"])
    if value is None or (kind == "file" and isinstance(value, bytes)):
        return value
    try:
        if kind == "file" and feature.is_picture and isinstance(value, list):
            return _pixels(value)
        if kind == "number" and not isinstance(value, str):
            return _number(value)
        if kind == "numbers" and not isinstance(value, str):
            return [np.nan if item is None else _number(item) for item in _list(value)]
        if kind == "items" and isinstance(value, list):
            return list(map(_text, value))
        if kind != "file":
            return _text(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UnusableValue(f"it must be {WANTED[str(kind)]}")


def _by_row(columns: Mapping[str, Any], names: Sequence[str]) -> list[Fields]:
    _check_has(columns, names, "inputs")
    for name in names:
        if not isinstance(columns[name], list) or len(columns[name]) != len(columns[names[0]]):
            raise Refusal(f"inputs.{name} must be a list with one value for each example.")
    rows = zip(*(columns[name] for name in names), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _check_has(given: Mapping[str, Any], names: Sequence[str], where: str) -> None:
    for name in names:
        if name not in given:
            others = [key[:200] for key in list(given)[:1000] if key not in names]
            match = nearest(name, others)
            hint = f"Is {match} meant to be it?" if match else "For a blank, send null."
            raise Refusal(f"{where} lacks the field {name}. {hint}")


def _decoded(text: Any) -> bytes:
    try:
        plain = "".join(text.split()).replace("-", "+").replace("_", "/")
        return base64.b64decode(plain + "=" * (-len(plain) % 4), validate=True)
    except (AttributeError, ValueError):
        raise UnusableValue("its b64 is not base64") from None


def _pixels(rows: list[Any]) -> Any:
    pixels = np.array(rows)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    is_image = pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
    if not (is_image and pixels.dtype.kind in "if" and np.isin(pixels, range(256)).all()):
        raise UnusableValue("pixels must be rows of whole numbers from 0 to 255, grey or RGB")
    return pixels.astype(np.uint8)


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float):
        raise TypeError
    return float(value)


def _text(value: Any) -> str:
    if isinstance(value, bytes | str):  # JSON can spell half a character, which has no UTF-8
        return (value if isinstance(value, bytes) else value.encode()).decode()
    if isinstance(value, bool | int):
        return json.dumps(value)
    number = _number(value)
    return "" if np.isnan(number) else str(int(number) if number.is_integer() else number)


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

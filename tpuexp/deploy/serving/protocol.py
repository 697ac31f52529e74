"""TensorFlow Serving's REST format: parsing requests, and describing them for OpenAPI.

No value in a request is ever treated as a path or a URL.
"""

import base64
import json
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tpuexp.catalog.feature import Features, InputFeature, UnusableValue
from tpuexp.core.errors import nearest
from tpuexp.typing import JsonObject

EXPECTED = {
    "file": 'a file\'s content, as {"b64": "..."}',
    "text": "text",
    "items": "text, or a list of items",
    "number": "a number",
    "numbers": "a list of numbers",
}


class RequestError(Exception):
    """A request is rejected with this message and HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def parse_body(body: bytes, names: Sequence[str]) -> tuple[list[object], bool]:
    """Return a request's examples, and whether it used the columnar format."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not JSON: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise RequestError('The body must be an object with either "instances" or "inputs".')
    if request.get("signature_name") not in (None, "", "serving_default"):
        raise RequestError("The only signature_name is serving_default.")
    key = "inputs" if "inputs" in request else "instances"
    examples = request[key]
    if key == "inputs" and isinstance(examples, dict):
        examples = _by_row(examples, names)
    if not (examples and isinstance(examples, list)):
        raise RequestError(f"{key} must be a list of one or more examples.")
    return examples, key == "inputs"


def example_fields(example: object, names: Sequence[str], where: str) -> JsonObject:
    """Return an example's fields. A single input may be a bare value. Extra fields are ignored."""
    if not isinstance(example, dict) or (list(example) == ["b64"] and "b64" not in names):
        if len(names) > 1:
            raise RequestError(f"{where} must be an object with {names[0]} and the other inputs.")
        return {names[0]: example}
    _require_fields(example, names, where)
    return example


def raw_value(feature: InputFeature, value: object) -> object:
    """Convert a JSON value to the feature's `raw_type`. None is a missing value."""
    kind = feature.raw_type
    if isinstance(value, dict) and list(value) == ["b64"]:
        value = _decode_base64(value["b64"])
    if value is None or (kind == "file" and isinstance(value, bytes)):
        return value
    try:
        if kind == "file" and feature.is_picture and isinstance(value, list):
            return _pixels(value)
        if kind == "number" and not isinstance(value, str):
            return _number(value)
        if kind == "numbers" and not isinstance(value, str):
            if not isinstance(value, list):
                raise TypeError
            return [np.nan if item is None else _number(item) for item in value]
        if kind == "items" and isinstance(value, list):
            return list(map(_text, value))
        if kind != "file":
            return _text(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UnusableValue(f"it must be {EXPECTED[str(kind)]}")


def _by_row(columns: JsonObject, names: Sequence[str]) -> list[JsonObject]:
    _require_fields(columns, names, "inputs")
    for name in names:
        if not isinstance(columns[name], list) or len(columns[name]) != len(columns[names[0]]):
            raise RequestError(f"inputs.{name} must be a list with one value for each example.")
    rows = zip(*(columns[name] for name in names), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _require_fields(given: JsonObject, names: Sequence[str], where: str) -> None:
    for name in names:
        if name not in given:
            others = [key[:200] for key in list(given)[:1000] if key not in names]
            match = nearest(name, others)
            hint = f"Is {match} a typo?" if match else "For a missing value, send null."
            raise RequestError(f"{where} lacks the field {name}. {hint}")


def _decode_base64(text: object) -> bytes:
    try:
        if not isinstance(text, str):
            raise ValueError
        # Accept line breaks, the URL-safe alphabet and missing padding.
        plain = "".join(text.split()).replace("-", "+").replace("_", "/")
        return base64.b64decode(plain + "=" * (-len(plain) % 4), validate=True)
    except ValueError:
        raise UnusableValue("its b64 is not valid base64") from None


def _pixels(rows: list[object]) -> NDArray[np.uint8]:
    pixels = np.array(rows)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    is_image = pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
    if not (is_image and pixels.dtype.kind in "if" and np.isin(pixels, range(256)).all()):
        raise UnusableValue("pixels must be rows of whole numbers from 0 to 255, grey or RGB")
    return pixels.astype(np.uint8)


def _number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError
    return float(value)


def _text(value: object) -> str:
    if isinstance(value, bytes | str):  # encoding rejects the lone surrogates that JSON allows
        return (value if isinstance(value, bytes) else value.encode()).decode()
    if isinstance(value, bool | int):
        return json.dumps(value)
    number = _number(value)
    return "" if np.isnan(number) else str(int(number) if number.is_integer() else number)


_TEXT, _NUMBER = {"type": ["string", "null"]}, {"type": ["number", "null"]}
_RAW_SCHEMAS: dict[str | None, JsonObject] = {
    "file": {"type": "object", "properties": {"b64": {"type": "string", "format": "base64"}}},
    "text": _TEXT,
    "items": {"oneOf": [_TEXT, {"type": "array", "items": {"type": "string"}}]},
    "number": _NUMBER,
    "numbers": {"type": "array", "items": _NUMBER},
}


def predict_body(features: Features) -> JsonObject:
    fields = {name: _RAW_SCHEMAS[feature.raw_type] for name, feature in features.inputs.items()}
    columns = {name: _list_of(schema) for name, schema in fields.items()}
    forms = {"instances": _list_of(_object(fields))}, {"inputs": _object(columns)}
    return _body("application/json", {"oneOf": list(map(_object, forms))})


def upload_body(features: Features) -> JsonObject:
    fields = {
        name: {"type": "string"} | ({"format": "binary"} if feature.raw_type == "file" else {})
        for name, feature in features.inputs.items()
    }
    return _body("multipart/form-data", _object(fields))


def model_metadata(features: Features, labels: Mapping[str, list[str]]) -> JsonObject:
    inputs = {n: {"type": f.name, "takes": f.raw_type} for n, f in features.inputs.items()}
    outputs: JsonObject = {n: {"type": f.name} for n, f in features.outputs.items()}
    for name, names in labels.items():
        outputs[name]["probabilities_of"] = names
    return {"inputs": inputs, "outputs": outputs}


def _object(properties: JsonObject) -> JsonObject:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list_of(schema: JsonObject) -> JsonObject:
    return {"type": "array", "items": schema}


def _body(media_type: str, schema: JsonObject) -> JsonObject:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}

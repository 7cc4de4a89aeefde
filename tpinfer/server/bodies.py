"""From the bytes of a body to its shape, within the limits on JSON."""

from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from tpinfer.protocol import errors
from tpinfer.protocol.errors import ApiError
from tpinfer.protocol.requests import Shape
from tpinfer.server import limits

S = TypeVar("S", bound=Shape)


def parse_body(shape: type[S], content: bytearray) -> S:
    marks = sum(map(content.count, b",[{"))
    if marks > limits.JSON_MARKS:
        raise ApiError(413, f"The body has {marks:,} commas and brackets, and the limit is {limits.JSON_MARKS:,}.")
    try:
        value = from_json(content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion" not in str(error):
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    else:
        if not _is_nested_deeper(value, limits.JSON_DEPTH):
            return validated(shape, value)
    raise ApiError(400, f"The body is nested more than {limits.JSON_DEPTH} deep.")


def validated(shape: type[S], value: Any) -> S:
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        raise errors.from_validation(error) from None


def _is_nested_deeper(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        holders = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = [item for holder in holders for item in holder]
    return any(isinstance(item, dict | list) for item in level)

"""Brings the JSON Schemas that pydantic and Zod write to the keywords that llguidance knows."""

import re
from collections.abc import Mapping
from typing import Any

Schema = dict[str, Any]

#: Keywords whose value is a schema or a list of them, and those that have a schema for each name.
HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
#: The formats that llguidance enforces.
KNOWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
#: Any string has one of these formats.
FREE_FORMATS = {"path", "file-path", "directory-path", "binary", "password"}
FORMAT_PATTERNS = {
    "base64": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    **{
        f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
        for version in range(1, 9)
    },
}
#: Look-around, a word's edge or a back-reference, none of which llguidance's patterns have.
BEYOND_REGULAR = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[bB1-9])")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
LARGEST_BOUND = 2**53
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
#: The most schemas that are looked at for one argument's types. References can form a loop.
MOST_VISITS = 100


def enforceable(root: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Return the schema in llguidance's keywords, and a warning for each kind of rule that had to be left out."""
    warnings: dict[str, None] = {}

    def rewritten(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(rewritten, schema))
        if not isinstance(schema, Mapping):
            return schema
        if schema.get("not") == {} and schema is not root:
            return False
        schema = dict(schema)
        for key, value in schema.items():
            if key in HOLD_SCHEMAS:
                schema[key] = rewritten(value)
            elif key in NAME_SCHEMAS and isinstance(value, Mapping):
                schema[key] = {name: rewritten(inner) for name, inner in value.items()}
        warnings.update(dict.fromkeys(_drop_what_cannot_be_held(schema)))
        _rewrite_format(schema)
        _rewrite_property_names(schema, root)
        return schema

    return rewritten(root), list(warnings)


def types_of(schema: Any, root: Any) -> list[str]:
    """Return the JSON types that a schema allows, whether it names them, refers to them or lists values."""
    types: list[Any] = []
    unvisited = [schema]
    for _ in range(MOST_VISITS):
        schema = unvisited.pop(0) if unvisited else None
        if not isinstance(schema, Mapping):
            continue
        types += _as_list(schema.get("type", "object" if "properties" in schema else []))
        if "type" not in schema:
            types += [JSON_TYPES.get(type(value), "null") for value in _listed_values(schema)]
        if schema.get("nullable"):
            types.append("null")
        unvisited.append(_referred_to(schema, root))
        for key in ("anyOf", "oneOf", "allOf"):
            unvisited += _as_list(schema.get(key, []))
    return list(dict.fromkeys(name for name in types if isinstance(name, str)))


def _drop_what_cannot_be_held(schema: Schema) -> list[str]:
    dropped = []
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and BEYOND_REGULAR.search(pattern):
        del schema["pattern"]
        dropped.append("a pattern with look-around or a back-reference")
    for key in BOUNDS:
        if isinstance(schema.get(key), int | float) and abs(schema[key]) > LARGEST_BOUND:
            del schema[key]
            dropped.append("a bound beyond 2^53")
    return dropped


def _rewrite_format(schema: Schema) -> None:
    name = schema.get("format")
    if not isinstance(name, str) or name in KNOWN_FORMATS:
        return
    if name in FORMAT_PATTERNS:
        schema.setdefault("pattern", FORMAT_PATTERNS[name])
    if name in FREE_FORMATS or "pattern" in schema:  # Zod gives its own formats as patterns too
        del schema["format"]


def _rewrite_property_names(schema: Schema, root: Mapping[str, Any]) -> None:
    """Say the same with `properties` or `patternProperties`, if the names are free, listed or given by a pattern."""
    names = schema.get("propertyNames")
    if not isinstance(names, Mapping):
        return
    names = _referred_to(names, root) or names
    rules = names.keys() - {"type", "title", "description"}
    values = schema.get("additionalProperties", {})
    if rules and ("properties" in schema or "patternProperties" in schema):
        return
    if rules in ({"enum"}, {"const"}):
        schema |= {"properties": dict.fromkeys(map(str, _listed_values(names)), values), "additionalProperties": False}
    elif rules == {"pattern"} and not BEYOND_REGULAR.search(str(names["pattern"])):
        schema |= {"patternProperties": {str(names["pattern"]): values}, "additionalProperties": False}
    elif rules:
        return
    del schema["propertyNames"]


def _referred_to(schema: Mapping[str, Any], root: Any) -> Mapping[str, Any] | None:
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target if isinstance(target, Mapping) else None


def _listed_values(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]

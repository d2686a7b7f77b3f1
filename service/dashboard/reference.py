"""The OpenAPI document arranged for reading. FastAPI's own /docs would load its scripts from a CDN."""

import json
from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]
_LIMITS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}


@dataclass(frozen=True)
class Entry:
    """A field, a parameter, a request body or a response."""

    name: str
    kind: list[str]
    """Words, some of which name shapes."""
    notes: list[str]
    description: str


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    summary: str
    description: str
    parameters: list[Entry]
    messages: list[Entry]


@dataclass(frozen=True)
class Shape:
    description: str
    fields: list[Entry]


def operations(document: Schema) -> list[Operation]:
    return [
        Operation(
            method.upper(),
            path,
            operation.get("summary", ""),
            operation.get("description", ""),
            [_parameter(parameter) for parameter in operation.get("parameters", [])],
            _messages(operation),
        )
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]


def shapes(document: Schema) -> dict[str, Shape]:
    return {
        name: Shape(
            schema.get("description", ""),
            [
                Entry(
                    field, _kind(part), _notes(part, field in schema.get("required", ())), part.get("description", "")
                )
                for field, part in schema.get("properties", {}).items()
            ],
        )
        for name, schema in document["components"]["schemas"].items()
    }


def _parameter(parameter: Schema) -> Entry:
    schema = parameter.get("schema", {})
    notes = [f"in the {parameter['in']}", *_notes(schema, parameter.get("required", False))]
    return Entry(parameter["name"], _kind(schema), notes, parameter.get("description", ""))


def _messages(operation: Schema) -> list[Entry]:
    request = {"Body": operation["requestBody"]} if "requestBody" in operation else {}
    return [
        Entry(name, _kind(content.get("schema", {})) if media else [], [media], message.get("description", ""))
        for name, message in (request | operation["responses"]).items()
        for media, content in message.get("content", {"": {}}).items()
    ]


def _kind(schema: Schema) -> list[str]:
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema:
        return [word for option in schema["anyOf"] for word in ("or", *_kind(option))][1:]
    if "enum" in schema:
        return [" | ".join(map(str, schema["enum"]))]
    if "prefixItems" in schema:
        return ["pair of", *_kind(schema["prefixItems"][0])]
    if "items" in schema:
        return ["list of", *_kind(schema["items"])]
    if "properties" in schema:
        return ["fields:", ", ".join(schema["properties"])]
    if isinstance(schema.get("additionalProperties"), dict):
        return ["map to", *_kind(schema["additionalProperties"])]
    return [schema.get("format") or schema.get("type") or "any"]


def _notes(schema: Schema, required: bool) -> list[str]:
    notes = ["required"] if required else []
    for option in schema.get("anyOf", [schema]):
        notes += [f"{words} {option[key]:.10g}" for key, words in _LIMITS.items() if key in option]
    if isinstance(schema.get("default"), str | int | float):
        notes.append(f"default {json.dumps(schema['default'])}")
    return notes

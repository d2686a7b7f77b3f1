"""JSON and YAML that people type: job specs, label maps and data.yaml. Importing this does not import torch."""

import json
from collections.abc import Iterable
from typing import Any

import yaml


class _RepeatedKey(Exception):
    pass


class _AsTyped(yaml.SafeLoader):
    """Leaves scalars as text, for the field that takes them to convert. To YAML 1.1, `no` is false and `010` is 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<")
        return super().construct_mapping(node, deep)


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _AsTyped.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda loader, node: node.value)


def parse_mapping(content: bytes | str) -> Any:
    """Raises a ValueError whose text completes "The file ..."."""
    try:
        try:
            return json.loads(content, object_pairs_hook=_unique)
        except ValueError:  # YAML is tried second, since PyYAML refuses some valid JSON, such as tab indents.
            return yaml.load(content, _AsTyped)
    except _RepeatedKey as error:
        raise ValueError(f"has {error} twice in one mapping.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"is neither JSON nor YAML: {str(error)[:500]}") from error


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise _RepeatedKey(repr(key[:80]))
        mapping[key] = value
    return mapping

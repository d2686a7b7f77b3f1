"""A job spec from a file and from flags, checked before anything starts."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from prunery._client import overlay
from prunery.errors import InputError
from pruning.data.text.mappings import parse_mapping
from pruning.runtimes import runtimes
from service.reporting.spec_flags import SPEC_FIELDS

Checked = TypeVar("Checked", bound=BaseModel)


def build_spec(kind: type[Checked], file: Path | None, flags: Mapping[str, Any]) -> Checked:
    """The spec in `file`, overridden by those `flags` that were given."""
    given = {name: value for name, value in flags.items() if name in SPEC_FIELDS and value not in (None, [], ())}
    changes: dict[str, Any] = {}
    for name, value in given.items():
        section, _, field = SPEC_FIELDS[name].rpartition(".")
        (changes.setdefault(section, {}) if section else changes)[field] = _parse(name, value)
    try:
        return kind.model_validate(overlay(read_mapping(file) if file else {}, changes))
    except ValidationError as error:
        flag_of = {SPEC_FIELDS[name]: _flag(name) for name in given}
        causes = [_explain(problem, flag_of, file) for problem in error.errors()]
        raise InputError("invalid_spec", "\n".join(causes), "Correct it. --help lists the options.") from None


def checked_flags(kind: type[Checked], **flags: Any) -> Checked:
    try:
        return kind(**flags)
    except ValidationError as error:
        causes = [_explain(problem, {name: _flag(name) for name in flags}, None) for problem in error.errors()]
        raise InputError("invalid_spec", "\n".join(causes), "Correct it. --help lists the options.") from None


def require_runtime(name: str) -> None:
    """Refuse a runtime that this machine lacks."""
    if remedy := runtimes()[name].missing():
        raise InputError("runtime_missing", f"This machine cannot run the runtime {name}.", remedy)


def read_mapping(file: Path) -> dict[str, Any]:
    try:
        value = parse_mapping(file.expanduser().read_bytes())
    except OSError as error:
        raise InputError("file_not_found", f"Cannot read {file}: {error.strerror}.", "Check the path.") from error
    except ValueError as error:
        raise InputError("invalid_spec", f"{file} {error}", "Correct the file.") from error
    if not isinstance(value, dict):
        raise InputError("invalid_spec", f"{file} does not hold a mapping.", "Write it as `name: value` lines.")
    return value


def split_numbers(text: str) -> list[str]:
    return re.split(r"[,x\s]+", text.strip("[]() "))


def _parse(name: str, value: Any) -> Any:
    if name in ("size", "mean", "std", "input_range", "pixel_range"):
        return split_numbers(value)
    if name not in ("max_ratio", "label_map"):
        return value
    pairs: dict[str, Any] = {}
    for item in value:
        key, equals, number = item.rpartition("=")
        if equals:
            pairs[key] = number
        elif name == "label_map":
            pairs |= read_mapping(Path(item))
        else:
            raise InputError("invalid_spec", f"{_flag(name)} {item} gives no ratio.", "Write it like 'layer1.*=0.25'.")
    return pairs


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _explain(problem: Any, flag_of: dict[str, str], file: Path | None) -> str:
    field = ".".join(map(str, problem["loc"][:2]))
    place = flag_of.get(field) or ", ".join(filter(None, (file.name if file else "", field)))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message

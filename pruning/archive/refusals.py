"""The ways in which a model file is refused, and the check that every value from one goes through."""

import reprlib
from typing import Any, TypeVar

from prunery.errors import InputError

T = TypeVar("T")

HOW_TO_EXPORT = (
    "Build the model in Python, load its weights, and export it:\n"
    "    example = (torch.randn(2, 3, 224, 224),)  # a batch of two, shaped like your data\n"
    "    program = torch.export.export(model.eval(), example, dynamic_shapes=[{0: torch.export.Dim.AUTO}])\n"
    '    torch.export.save(program, "model.pt2")'
)

_brief = reprlib.Repr()
_brief.maxstring = 120


def quote(value: Any) -> str:
    """A value from the file, short and printable enough for a message."""
    return _brief.repr(value)


def not_exported(what: str) -> InputError:
    return InputError("model_not_exported", f"The model file is {what}.", HOW_TO_EXPORT)


def damaged(cause: str) -> InputError:
    return InputError(
        "model_damaged",
        f"The model file is damaged: {cause}.",
        "Copy or upload it again, or write it again with torch.export.save.",
    )


def too_large(cause: str, remedy: str) -> InputError:
    return InputError("model_unsupported", f"The model file is past a limit: {cause}.", remedy)


def unsupported(detail: str, remedy: str) -> InputError:
    return InputError("model_unsupported", detail, remedy)


def expect(value: Any, kind: type[T]) -> T:
    """`value`, if it is exactly a `kind`. JSON can hold anything, and these values end up in generated code."""
    if type(value) is not kind:
        raise damaged(f"it holds {quote(value)} where a value of type {kind.__name__} belongs")
    return value


def variant(union: Any) -> tuple[str, Any]:
    """The tag and the value of one of the format's unions, such as `{"as_int": 3}`."""
    if len(expect(union, dict)) != 1:
        raise damaged(f"{quote(union)} should have exactly one field")
    return next(iter(union.items()))

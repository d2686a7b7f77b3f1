"""Prunery's Python API. torch is imported only by the functions that need it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prunery.errors import InputError, PruneryError, ServerError

if TYPE_CHECKING:
    from prunery._export import export

__all__ = ["InputError", "PruneryError", "ServerError", "export"]

_HOMES = {"export": "_export"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prunery' has no attribute {name!r}")
    return getattr(import_module(f"prunery.{_HOMES[name]}"), name)

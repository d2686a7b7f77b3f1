"""Prunery's Python API. torch is imported only by the functions that need it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prunery.errors import InputError, PruneryError, ServerError

if TYPE_CHECKING:
    from prunery._check import check
    from prunery._client import Client
    from prunery._export import export
    from prunery._job import Job
    from prunery._load import load
    from prunery._local import prune
    from prunery._recipe import apply_recipe
    from prunery._results import Result

__all__ = [
    "Client",
    "InputError",
    "Job",
    "PruneryError",
    "Result",
    "ServerError",
    "apply_recipe",
    "check",
    "export",
    "load",
    "prune",
]

_HOMES = {
    "Client": "_client",
    "Job": "_job",
    "Result": "_results",
    "apply_recipe": "_recipe",
    "check": "_check",
    "export": "_export",
    "load": "_load",
    "prune": "_local",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'prunery' has no attribute {name!r}")
    return getattr(import_module(f"prunery.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

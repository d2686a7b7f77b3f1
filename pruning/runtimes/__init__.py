"""The runtimes that a model can be shipped for: one class each, in a file of its own in this folder.

The server reads what a runtime can do, and never imports torch. So a runtime imports its libraries inside its methods.
"""

import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pruning.runtimes.base import Runtime


@cache
def runtimes() -> dict[str, type["Runtime"]]:
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    base = import_module(f"{__name__}.base").Runtime
    kinds: Iterable[Any] = (kind for module in modules for kind in vars(module).values() if isinstance(kind, type))
    return {kind.name: kind for kind in kinds if issubclass(kind, base) and kind is not base}


def runtime_names() -> list[str]:
    return list(runtimes())

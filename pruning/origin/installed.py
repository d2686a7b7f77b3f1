"""Checking that a model's library is installed."""

import os
from importlib.util import find_spec

from prunery.errors import InputError


def require(library: str, title: str) -> None:
    """Call this before importing the library, which reads these variables then."""
    if find_spec(library) is None:
        detail = f"{title} needs {library}, which is not installed where the worker runs."
        raise InputError("needs_hub_extra", detail, "Install Prunery with its hub extra: pip install '.[hub]'.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Some architectures would download a kernel and run it.
    os.environ["USE_HUB_KERNELS"] = "NO"

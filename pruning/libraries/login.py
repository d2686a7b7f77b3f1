"""What a worker that serves other people may read on the Hugging Face hub. Importing this does not import torch."""

import hashlib
import os
from pathlib import Path


def use_service_login(token: str | None, caches: Path) -> None:
    """From now on, child processes reach the hub with `token` or anonymously, and never with the operator's login."""
    # The hub's client falls back on its cache when it is refused, so a cache may hold only what its token may read.
    cache = caches / (hashlib.sha256(token.encode()).hexdigest()[:16] if token else "public")
    os.environ.update(HF_HUB_CACHE=str(cache), HF_TOKEN=token or "", HF_HUB_DISABLE_IMPLICIT_TOKEN=str(int(not token)))

"""The one file of code in a pretrained/ folder whose shapes no config can state."""

import inspect
from dataclasses import asdict
from typing import Any

from prunery import _resizing
from prunery._resizing import Edits

LOADER_MODULE = "modeling_pruned"
EDITS_SETTING = "pruning"
_NO_SUCH_ATTENTION = "this folder needs trust_remote_code=True"

# The class has its parent's name, by which pipelines and Trainer recognise a model's task.
_CLASS = '''

class {name}(transformers.{name}):
    """Built dense, and then resized as the config says."""

    def __init__(self, config, *args, **kwargs):
        if config._attn_implementation == "{refusal}":
            config._attn_implementation = None
        super().__init__(config, *args, **kwargs)
        # No stored tensor of a resized or dropped layer has its dense shape, so the parent class refuses this folder.
        resize(self, Edits(**config.{setting}), persistent=True)
'''


def loader_source(kind: Any) -> str:
    resizing = inspect.getsource(_resizing).replace("import torch\n", "import torch\nimport transformers\n", 1)
    return resizing + _CLASS.format(name=kind.__name__, setting=EDITS_SETTING, refusal=_NO_SUCH_ATTENTION)


def loader_settings(kind: Any, edits: Edits) -> dict[str, Any]:
    """What the config gains."""
    settings = {"auto_map": _auto_map(kind), EDITS_SETTING: asdict(edits)}
    # A model that only shrinks its images has the dense shapes, so something else must stop the parent class.
    return settings if edits.shapes or edits.dropped else settings | {"attn_implementation": _NO_SUCH_ATTENTION}


def _auto_map(kind: Any) -> dict[str, str]:
    """Each Auto class that gives the dense model, or else AutoModel, is pointed at the loader."""
    from transformers.models.auto import modeling_auto

    classes = {name: auto for name, auto in vars(modeling_auto).items() if name.startswith("AutoModel")}
    given = {name: auto._model_mapping.get(kind.config_class, None) for name, auto in classes.items()}
    autos = [name for name, kinds in given.items() if kind in (kinds if isinstance(kinds, tuple) else [kinds])]
    return dict.fromkeys(autos or ["AutoModel"], f"{LOADER_MODULE}.{kind.__name__}")

"""A library's own files, for a model whose vocabulary was trimmed."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.graph.network import Network, like
from pruning.origin.record import Origin

_OTHER_FORMS = re.compile(r"(.*/)?(vocab\.(txt|json)|merges\.txt|added_tokens\.json|.*\.codes)")
"""Of the vocabulary. A library that found one would prefer it, or add its tokens back."""
_SETTINGS = re.compile(r"(.*/)?(config|generation_config|tokenizer_config)\.json")


def with_vocabulary(origin: Origin, dense: Network, tokenizer: str, recipe: dict[str, Any]) -> tuple[Origin, Network]:
    """The dense model as if it had been made with the recipe's vocabulary."""
    names, tensors = recipe["vocabulary"], dense.tensors
    kept = recipe["tensors"][names[0]]["keep"]["0"]
    origin = _with_files(origin, tokenizer, kept, len(tensors[names[0]]))
    trimmed = {id(tensors[name]): like(tensors[name], tensors[name].detach()[kept]) for name in names}
    tensors = {name: trimmed.get(id(tensor), tensor) for name, tensor in tensors.items()}
    return origin, Network.build(dense.copy_graph(), tensors, dense.signature, dense.extras)


def _with_files(origin: Origin, tokenizer: str, kept: Sequence[int], dense_size: int) -> Origin:
    new = {old: number for number, old in enumerate(kept)}

    def renumbered(name: str, value: Any) -> Any:
        if name == "vocab_size" and value == dense_size:
            return len(kept)
        if name == "added_tokens_decoder":
            return {str(new[int(number)]): token for number, token in value.items() if int(number) in new}
        if isinstance(value, dict):
            return {key: renumbered(key, inner) for key, inner in value.items()}
        if name.endswith(("_token_id", "suppress_tokens")) and isinstance(value, list):
            return [new[number] for number in value if number in new]
        return new.get(value) if name.endswith("_token_id") and isinstance(value, int) and value >= 0 else value

    files = {
        path: json.dumps(renumbered("", json.loads(text)), indent=2) if _SETTINGS.fullmatch(path) else text
        for path, text in origin.files.items()
        if not _OTHER_FORMS.fullmatch(path)
    }
    return origin.model_copy(update={"files": files | {TOKENIZER_FILE: tokenizer}, "vocabularies": {}})

"""PEFT adapters. One names a base model that only the user can reach, so it is merged here, before the upload."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from prunery.errors import InputError
from prunery.libraries.folders import CONFIG, SETTINGS, TOKENIZER, matching

_MERGE_IT = "Merge it in your own code, and give that folder: model.merge_and_unload().save_pretrained(folder)."
_HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
"""By PEFT's `task_type`."""


def merge_adapter(adapter: Path, target: Path) -> None:
    """Write the base model with the adapter merged into it. The adapter's own tokenizer and processor come first."""
    if find_spec("peft") is None:
        raise InputError("needs_peft", f"{adapter} is a PEFT adapter, and peft is not installed.", "pip install peft")
    from prunery._export import first_lines

    try:
        _merge(adapter, target)
    except Exception as error:  # peft, transformers and the hub's client each have their own.
        raise InputError("adapter_failed", f"{adapter} could not be merged: {first_lines(error)}", _MERGE_IT) from error


def _merge(adapter: Path, target: Path) -> None:
    import peft
    import transformers
    from huggingface_hub import snapshot_download

    settings = peft.PeftConfig.from_pretrained(str(adapter))
    name, revision = settings.base_model_name_or_path, settings.revision
    base = Path(name)
    if not base.is_dir():
        base = Path(snapshot_download(name, revision=revision, allow_patterns=list(SETTINGS), ignore_patterns="*/*"))
    config = transformers.AutoConfig.from_pretrained(adapter if (adapter / CONFIG).exists() else base)
    if settings.task_type in ("SEQ_CLS", "TOKEN_CLS"):
        # The adapter holds the whole head, whose size the base model's config need not know.
        weights = peft.load_peft_weights(str(adapter), device="cpu")
        heads = [
            len(values)
            for key, values in weights.items()
            if key.endswith(("score.weight", "classifier.weight", "out_proj.weight"))
        ]
        config.num_labels = heads[-1] if heads else config.num_labels
    stated = (settings.auto_mapping or {}).get("base_model_class") or config.architectures[0]
    kind = getattr(transformers, _HEADS.get(settings.task_type, stated))
    model = kind.from_pretrained(name, revision=revision, config=config, ignore_mismatched_sizes=True)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(target)

    own, inherited = ([path.name for path in folder.iterdir()] for folder in (adapter, base))
    if matching(own, TOKENIZER):
        inherited = sorted(set(inherited) - set(matching(inherited, TOKENIZER)))
    for folder, names in ((adapter, own), (base, inherited)):
        for file in matching(names, SETTINGS):
            if not file.startswith("adapter_") and not (target / file).exists():
                shutil.copyfile(folder / file, target / file)

"""Tiny random models, as their libraries save them."""

from contextlib import ExitStack

import pytest

from pruning.data.files import open_files

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "film", "bad"]
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def tokenizer():
    return transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)})


def bert(kind=transformers.BertForSequenceClassification, **config):
    return kind(transformers.BertConfig(vocab_size=9, max_position_embeddings=40, **SMALL, **config)).eval()


def saved(folder, *parts, **options):
    for part in parts:
        part.save_pretrained(folder, **options)
    return folder


def loaded(folder):
    """As a worker loads it, without the export, which takes most of the time."""
    from pruning.libraries.folders import load_folder

    with ExitStack() as stack:
        return load_folder(open_files(folder, stack), stack)

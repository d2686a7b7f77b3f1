import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from prunery.errors import InputError
from pruning.data.formats import describe
from pruning.tasks.token_classification import entities
from tests.pruning.data.networks import carrying, dense_metric, everything, items_of, prepare_whole, save
from tests.pruning.data.samples import byte_tokenizer, text_network

TAGS = ["O", "B-PER", "I-PER", "B-LOC"]
WORDS = [["Ann", "Bell", "saw", "Oslo"], ["#", "Oslo", "isn't", "Ann", "Otto"]]
TRUE = [["B-PER", "I-PER", "O", "B-LOC"], ["O", "B-LOC", "O", "B-PER", "I-PER"]]
F1 = 200 * 3 / (5 + 4)
"""The model takes Ann Otto for a person and a place, and finds the other three."""


class ByFirstLetter(nn.Module):
    def __init__(self):
        super().__init__()
        classes = torch.zeros(256, dtype=torch.long)
        classes[byte_tokenizer().encode("ABOl").ids] = torch.tensor([1, 2, 3, 3])
        self.table = nn.Embedding.from_pretrained(5 * torch.eye(4)[classes])

    def forward(self, input_ids, attention_mask):
        return self.table(input_ids) * attention_mask[..., None]


@pytest.fixture(scope="module")
def nameless():
    return text_network(ByFirstLetter())


@pytest.fixture(scope="module")
def tagger(nameless):
    return carrying(nameless, labels=TAGS)


def conll(line, tags=TRUE, top=""):
    sentences = (enumerate(zip(*sentence, strict=True), 1) for sentence in zip(WORDS, tags, strict=True))
    return top + "\n".join("".join(line.format(n=n, word=w, tag=t) + "\n" for n, (w, t) in each) for each in sentences)


def records(tags, key="ner_tags"):
    return "".join(json.dumps({"id": 1, "tokens": w, key: t}) + "\n" for w, t in zip(WORDS, tags, strict=True))


def numbered(names):
    return [[names.index(tag) for tag in tags] for tags in TRUE]


def parquet():
    features = {"info": {"features": {"ner_tags": {"feature": {"names": TAGS[::-1]}}}}}
    columns = {"tokens": WORDS, "pos_tags": numbered(TAGS), "ner_tags": numbered(TAGS[::-1])}
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps(features)})
    pyarrow.parquet.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def printed(show):
    return "tokens\ttags\n" + "".join(f"{show(w)}\t{show(t)}\n" for w, t in zip(WORDS, TRUE, strict=True))


FORMS = {
    "a.conll": conll("{word} {tag}"),
    "conll2003.txt": conll("{word} NN I-NP {tag}", top="-DOCSTART- -X- -X- O\n\n"),
    "windows.tsv": conll("{word}\t{tag}").replace("\n", "\r\n").encode("utf-16"),
    "numbered.iob2": conll("{n}\t{word}\t{tag}", top="# sent_id = 1\n"),
    "io.conll": conll("{word} {tag}", [[tag.replace("B-", "I-") for tag in tags] for tags in TRUE]),
    "names.jsonl": records(TRUE),
    "labels.jsonl": records(TRUE, "labels"),
    "numbers.jsonl": records(numbered(TAGS)),
    "hub.parquet": parquet(),
    "python.tsv": printed(str),
    "numpy.tsv": printed(np.array),
}


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_entity_f1(tagger, tmp_path, name):
    splits = prepare_whole(tagger, path := saved(tmp_path / name, FORMS[name]))
    assert (splits.task.name, dense_metric(tagger, splits)) == ("token-classification", pytest.approx(F1))
    assert describe(path)["rows"] == 2


def test_label_map_names_the_classes_of_a_model_without_names(nameless, tmp_path):
    path, label_map = saved(tmp_path / "a.jsonl", FORMS["numbers.jsonl"]), {tag: n for n, tag in enumerate(TAGS)}
    with pytest.raises(InputError, match="Give label_map"):
        prepare_whole(nameless, path)
    assert dense_metric(nameless, prepare_whole(nameless, path, label_map=label_map)) == pytest.approx(F1)


def test_token_arrays_are_scored_by_entity_on_request(tagger, tmp_path):
    batch = everything(prepare_whole(tagger, saved(tmp_path / "a.conll", FORMS["a.conll"])).test)
    labels = batch.target.masked_fill(batch.target < 0, -100)
    labels = torch.where(labels < 0, labels, torch.tensor([0, 1, 2, 3, 3, 1, 2, 0])[labels.clamp(0)])
    path = save(tmp_path / "a.npz", input_ids=batch.inputs[0], attention_mask=batch.inputs[1], y=labels)
    assert dense_metric(tagger, prepare_whole(tagger, path, task="token-classification")) == pytest.approx(F1)


def test_a_tag_goes_to_the_first_piece_of_its_word(tagger, tmp_path):
    pieces = ["[UNK]", "[CLS]", "[SEP]", "Ann", "Be", "##ll", "is", "##n", "'", "t", "saw", "Os", "##lo"]
    tokenizer = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    network = tagger.with_extras({"tokenizer.json": tokenizer.to_str()})
    batch = everything(prepare_whole(network, saved(tmp_path / "a.conll", FORMS["a.conll"])).test)
    tagged = [pieces[piece] for piece in batch.inputs[0][batch.target >= 0]]
    assert tagged == ["Ann", "Be", "saw", "Os", "[UNK]", "Os", "is", "Ann", "[UNK]"]


@pytest.mark.parametrize(
    ("tags", "found"),
    [
        ("B-X I-X O I-X I-Y B-Y", {("X", 0, 1), ("X", 3, 3), ("Y", 4, 4), ("Y", 5, 5)}),
        ("B-X E-X S-X B-X L-X U-Y", {("X", 0, 1), ("X", 2, 2), ("X", 3, 4), ("Y", 5, 5)}),
        ("NOUN NOUN O", {("NOUN", 0, 0), ("NOUN", 1, 1)}),
    ],
)
def test_entities_under_each_scheme(tags, found):
    assert entities(tags.split()) == found


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.conll", "Ann B-PER\nBell\n", "Line 2 of a.conll"),
        ("a.jsonl", records([TRUE[0], TRUE[0]]), "line 2 of a.jsonl differ in number"),
        ("a.jsonl", records([[0] * 4, [9] * 5]), "'9' are out of range"),
        ("a.jsonl", records([[3, 0, 1, 0], [1, 0, 3, 0, 0]]), "numbered otherwise"),
    ],
)
def test_a_fault_is_named(tagger, tmp_path, name, content, words):
    with pytest.raises(InputError, match=words):
        splits = prepare_whole(tagger, saved(tmp_path / name, content))
        splits.task.check_dense(items_of(tagger, splits))

"""Rows are padded and cut as the model's tokenizer does it, and everything that is aligned with tokens follows."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tokenizers import processors
from torch import nn

from prunery._datasets import write_dataset
from prunery.errors import InputError
from pruning.data.source import Feed
from tests.pruning.data.networks import dense_metric, everything, prepare_whole, save
from tests.pruning.data.samples import byte_tokenizer, text_network, texts_in
from tests.pruning.tasks.test_question_answering import Brackets

PAIRS = [("a", "film"), ("quite a long first text", "and a second"), ("so so", "ok")]


def records(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return path


def carrying(network, tokenizer=None, **settings):
    extras = {"tokenizer.json": (tokenizer or byte_tokenizer()).to_str()}
    return network.with_extras(extras | ({"preprocessing.json": json.dumps(settings)} if settings else {}))


class Everything(nn.Module):
    def forward(self, input_ids, token_type_ids, attention_mask, position_ids):
        return (input_ids + token_type_ids + attention_mask + position_ids).sum(1, keepdim=True) * torch.ones(2)


@pytest.fixture(scope="module")
def classifier():
    return text_network(Everything(), inputs=4)


@pytest.mark.parametrize(
    ("padding", "truncation"),
    [
        ({"pad_id": 7, "pad_type_id": 3, "direction": "left"}, {"max_length": 14}),
        ({"pad_id": 9, "length": 20}, {"max_length": 20, "direction": "left"}),
        ({"pad_to_multiple_of": 8, "direction": "left"}, {"max_length": 27, "strategy": "only_second"}),
    ],
)
def test_a_bare_tokenizer_pads_and_truncates_as_it_does_itself(classifier, tmp_path, padding, truncation):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A <e>", "$A $B:1 <e>:2", special_tokens=[("<e>", 1)])
    tokenizer.enable_padding(**padding)
    tokenizer.enable_truncation(**truncation)
    data = records(tmp_path / "pairs.jsonl", [{"text1": first, "text2": second} for first, second in PAIRS])
    batch = everything(prepare_whole(carrying(classifier, tokenizer), data).test)
    ids, types, mask, positions = batch.inputs
    expected = [(row.ids, row.type_ids, row.attention_mask) for row in tokenizer.encode_batch(PAIRS)]
    assert list(zip(ids.tolist(), types.tolist(), mask.tolist(), strict=True)) == expected
    assert batch.mask.tolist() == mask.tolist()
    assert all(row[real].tolist() == list(range(real.sum())) for row, real in zip(positions, batch.mask, strict=True))


def test_preprocessing_json_overrules_the_tokenizer_and_the_option_overrules_both(classifier, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.enable_padding(pad_id=7, direction="left")
    tokenizer.enable_truncation(3)
    network = carrying(classifier, tokenizer, pad_id=0, truncation_side="left", max_length=4, prompt="q: ")
    data = records(tmp_path / "texts.jsonl", [{"text": "a"}, {"text": "x" * 2000 + " the end"}])
    splits = prepare_whole(network, data, max_length=7)
    batch = everything(splits.test)
    assert texts_in(batch) == ["q: a", "the end"] and batch.inputs[0][0, :3].tolist() == [0, 0, 0]
    assert json.loads(splits.extras["preprocessing.json"])["padding_side"] == "left"


def test_a_tokenizer_that_never_padded_still_names_its_pad_token(classifier, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<s>", "[PAD]"])
    data = records(tmp_path / "texts.jsonl", [{"text": "a"}, {"text": "abc"}])
    assert everything(prepare_whole(carrying(classifier, tokenizer), data).test).inputs[0][0, 1:].tolist() == [257] * 2


def test_a_side_that_does_not_exist_is_refused(classifier, tmp_path):
    with pytest.raises(InputError, match="padding_side"):
        prepare_whole(carrying(classifier, padding_side="top"), records(tmp_path / "a.jsonl", [{"text": "a"}]))


def test_a_feed_stored_without_a_side_is_padded_on_the_right():
    column = {"file": "column1.bin", "dtype": "<i4", "rows": 2, "shape": None}
    feed = Feed.model_validate({"kind": "tokens", "column": column, "dtype": "int64"})
    assert (feed.pads_left, feed.multiple) == (False, 1)


class Masked(nn.Module):
    def __init__(self, marks_padding):
        super().__init__()
        self.table, self.marks_padding = nn.Embedding(256, 2), marks_padding

    def forward(self, tokens, padding_mask):
        return (self.table(tokens) * (1 - padding_mask if self.marks_padding else padding_mask)[..., None]).sum(1)


@pytest.mark.parametrize("marks_padding", [True, False])
def test_a_padding_mask_marks_what_the_model_takes_it_to_mark(tmp_path, marks_padding):
    data = records(tmp_path / "texts.jsonl", [{"text": "a"}, {"text": "abc"}])
    batch = everything(prepare_whole(text_network(Masked(marks_padding)), data).test)
    assert batch.mask.tolist() == [[True, False, False], [True] * 3]
    assert torch.equal(batch.inputs[1].bool(), batch.mask ^ marks_padding)


class Capitals(nn.Module):
    """Tags a word as a name if its first letter is a capital."""

    def forward(self, input_ids, attention_mask):
        first, last = byte_tokenizer().encode("AZ").ids
        return 9.0 * F.one_hot(((input_ids >= first) & (input_ids <= last)).long() * attention_mask, 2)


@pytest.fixture(scope="module")
def tagger():
    return text_network(Capitals())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"padding_side": "left"}, 7),
        ({"padding_side": "left", "prompt": "Tag This: "}, 7),
        # Of "Bob", only "ob" is left, which has no tag.
        ({"truncation_side": "left", "max_length": 10}, 4),
    ],
)
def test_tags_stay_on_their_words(tagger, tmp_path, settings, words):
    sentences = [["Ann", "ran"], ["we", "met", "Bob", "in", "Oslo"]]
    rows = [{"tokens": row, "tags": ["NAME" if word.istitle() else "O" for word in row]} for row in sentences]
    network = carrying(tagger, labels=["O", "NAME"], **settings)
    splits = prepare_whole(network, records(tmp_path / "tags.jsonl", rows))
    assert dense_metric(network, splits) == 100 and (everything(splits.test).target >= 0).sum() == words


@pytest.fixture(scope="module")
def reader():
    return text_network(Brackets())


@pytest.mark.parametrize(
    ("settings", "opening"),
    [
        ({"padding_side": "left", "prompt": "Read: "}, "Read: In <Oslo>.Where?"),
        ({"truncation_side": "left", "max_length": 20}, "Where?In <Oslo>."),
    ],
)
def test_answers_are_found_where_they_are(reader, tmp_path, settings, opening):
    asked = [
        ("Where?", "In <Oslo>.", "Oslo"),
        ("Who?", "so " * 100 * ("max_length" in settings) * 9 + "by <Ann Bell>", "Ann Bell"),
    ]
    rows = [{"question": question, "context": context, "answer": answer} for question, context, answer in asked]
    network = carrying(reader, **settings)
    splits = prepare_whole(network, records(tmp_path / "asked.jsonl", rows))
    assert dense_metric(network, splits) == 100 and texts_in(everything(splits.test))[0] == opening


class NextByte(nn.Module):
    """Causal, with learnt positions. A position that may attend to nothing attends to all, as in eager attention."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, 256), nn.Embedding(64, 256)

    def forward(self, input_ids, attention_mask):
        places = torch.arange(input_ids.shape[1])
        allowed = (places[:, None] >= places) * attention_mask[:, None]
        return (1e4 * allowed).softmax(2) @ (self.tokens(input_ids) + self.places(places))


@pytest.fixture(scope="module")
def language_model():
    return text_network(NextByte())


def test_a_text_has_the_perplexity_that_it_has_alone_though_its_tokenizer_pads_on_the_left(language_model, tmp_path):
    texts, network = ["abc", "a longer text"], carrying(language_model, padding_side="left")
    splits = prepare_whole(network, records(tmp_path / "texts.jsonl", [{"text": text} for text in texts]))
    rows = [torch.tensor([byte_tokenizer().encode(text).ids]) for text in texts]
    losses = [F.cross_entropy(network(x, torch.ones_like(x))[0][0, :-1], x[0, 1:], reduction="none") for x in rows]
    assert dense_metric(network, splits) == pytest.approx(torch.cat(losses).mean().exp().item(), rel=1e-5)


def test_token_arrays_that_are_padded_on_the_left_are_language_modelling(language_model, tmp_path):
    ids, mask = np.array([[9, 9, 5, 6], [9, 4, 5, 6]]), np.array([[0, 0, 1, 1], [0, 1, 1, 1]])
    data = save(tmp_path / "ids.npz", input_ids=ids, attention_mask=mask)
    splits = prepare_whole(language_model, data, task="language-modelling")
    batch = everything(splits.test)
    assert [count for _, count in splits.task.collect(language_model(*batch.inputs), batch)] == [1, 2]


@pytest.mark.parametrize(("given", "expected"), [([4, 0, 0], [7, 7, 4]), ([4, 9, 9], [4, 9, 9])])
def test_token_arrays_padded_with_plain_zeros_get_the_padding_of_the_model(tmp_path, given, expected):
    arrays = {
        "input_ids": [given, [1, 0, 3]],
        "attention_mask": [[1, 0, 0], [1, 1, 1]],
        "y": [[1, -100, -100], [0] * 3],
    }
    network = carrying(text_network(Tagger()), pad_id=7, padding_side="left", labels=["O", "NAME"])
    batch = everything(prepare_whole(network, save(tmp_path / "a.npz", **arrays), task="token-classification").test)
    assert batch.inputs[0].tolist() == [expected, [1, 0, 3]]
    assert batch.mask[0].tolist() == (batch.target[0] == 1).tolist() == [token == 4 for token in expected]


def test_the_pad_id_marks_the_padding_of_token_arrays_without_a_mask(tmp_path):
    network = carrying(text_network(nn.Embedding(256, 256), inputs=1), pad_id=7)
    data = save(tmp_path / "a.npz", x=[[1, 7, 2, 7, 7], [7, 7, 7, 1, 2]])
    splits = prepare_whole(network, data, task="language-modelling")
    batch = everything(splits.test)
    assert [count for _, count in splits.task.collect(network(*batch.inputs), batch)] == [2, 1]


class Tagger(nn.Module):
    """Each token's scores depend on the whole row."""

    def forward(self, input_ids, attention_mask):
        return (input_ids + (input_ids * attention_mask).sum(1, keepdim=True))[..., None] * torch.tensor([1.0, 2.0])


@pytest.mark.parametrize("family", ["Llama", "XLNet"])
def test_a_dataset_of_unequal_rows_gives_a_module_the_answers_that_it_gives_each_alone(tmp_path, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    sizes = {"d_model": 8, "n_head": 2, "d_head": 4, "n_layer": 1, "d_inner": 8} if family == "XLNet" else sizes
    config = getattr(transformers, f"{family}Config")(vocab_size=9, pad_token_id=7, initializer_range=0.5, **sizes)
    module = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in ([1, 2], [3, 4, 5, 6])]
    write_dataset(rows, module, tmp_path / "a.npz")
    together = module(**{name: torch.from_numpy(array) for name, array in np.load(tmp_path / "a.npz").items()}).logits
    alone = torch.cat([module(torch.tensor([row["input_ids"]])).logits for row in rows])
    torch.testing.assert_close(together, alone)


class Wide(nn.Module):
    def forward(self, input_ids, attention_mask):
        return {"last_hidden_state": (input_ids * attention_mask)[..., None] * torch.ones(300)}


def test_a_hidden_state_wider_than_the_vocabulary_does_not_make_a_language_model(tmp_path):
    (tmp_path / "proteins.txt").write_text("MKV\nGAVL\n")
    splits = prepare_whole(text_network(Wide()), tmp_path / "proteins.txt", task="embedding")
    assert texts_in(everything(splits.test)) == ["MKV", "GAVL"]

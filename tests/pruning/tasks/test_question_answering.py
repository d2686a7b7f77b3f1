import csv
import io
import json

import pytest
import torch
from torch import nn

from prunery.errors import InputError
from pruning.tasks.question_answering import answer_f1
from tests.pruning.data.networks import dense_metric, everything, items_of, prepare, prepare_whole
from tests.pruning.data.samples import byte_tokenizer, text_network, texts_in

ASKED = [
    ("<Who?>", "It was <Zoë Bell>, we hear.", ["Ann", "Zoë Bell"]),
    ("Where?", "In <the old town> of Oslo.", ["old town of Oslo"]),
    ("When?", "In 1990, or <not>.", ["1990"]),
]
F1 = 100 * (1 + 2 / 3 + 0) / 3


class Brackets(nn.Module):
    """Answers with what stands between < and >."""

    def forward(self, input_ids, attention_mask):
        start, end = (9.0 * (input_ids == mark) * attention_mask for mark in byte_tokenizer().encode("<>").ids)
        return {"start_logits": start, "end_logits": end}


@pytest.fixture(scope="module")
def reader():
    return text_network(Brackets())


def squad(asked):
    def paragraph(question, context, answers):
        return {"context": context, "qas": [{"question": question, "answers": [{"text": text} for text in answers]}]}

    return json.dumps({"version": "1.1", "data": [{"paragraphs": [paragraph(*row) for row in asked]}]}, indent=2)


def as_csv(answers):
    rows = [(n, question, context, answers(texts)) for n, (question, context, texts) in enumerate(ASKED)]
    csv.writer(buffer := io.StringIO()).writerows([("id", "question", "context", "answers"), *rows])
    return buffer.getvalue()


RECORDS = [
    {"title": "T", "context": c, "question": q, "answers": {"answer_start": [0], "text": a}} for q, c, a in ASKED
]
FORMS = {
    "squad.json": squad(ASKED),
    "flat.json": json.dumps({"data": RECORDS}),
    "hub.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "plain.csv": as_csv(lambda texts: texts[-1]),
    "python.csv": as_csv(lambda texts: [{"text": text, "answer_start": 8} for text in texts]),
    "numpy.csv": as_csv(
        lambda texts: f"{{'text': array({texts}, dtype=object), 'answer_start': array([8], dtype=int32)}}"
    ),
}


def saved(path, content):
    path.write_text(content, encoding="utf-8")
    return path


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_f1(reader, tmp_path, name):
    splits = prepare_whole(reader, saved(tmp_path / name, FORMS[name]))
    items = items_of(reader, splits)
    assert (splits.task.name, splits.task.metric(items, items)) == ("question-answering", pytest.approx(F1))
    assert splits.task.other_metrics(items, items) == {"exact match": pytest.approx(100 / 3)}
    assert texts_in(everything(splits.test)) == [question + context for question, context, _ in ASKED]


@pytest.mark.parametrize(
    ("ours", "true", "f1"),
    [
        ("The Denver Broncos.", "denver  broncos, Denver", 0.8),
        ("an 8-year-old", "8yearold theatre", 2 / 3),
        ("", "the", 1),
        ("", "Oslo", 0),
    ],
)
def test_case_punctuation_and_articles_do_not_count(ours, true, f1):
    assert answer_f1(ours, true) == pytest.approx(f1)


def test_a_model_may_abstain_where_some_questions_have_no_answer(reader, tmp_path):
    asked = [ASKED[1], ("<Why?", "Nothing is said.", [])]
    splits = prepare_whole(reader, saved(tmp_path / "v2.json", squad(asked)))
    assert dense_metric(reader, splits) == pytest.approx(100 * (2 / 3 + 1) / 2)


def test_the_questions_on_one_passage_stay_in_one_split(reader, tmp_path):
    asked = [(f"{question}?", f"<{passage}>", [str(passage)]) for passage in range(30) for question in range(4)]
    splits = prepare(reader, saved(tmp_path / "a.json", squad(asked)))
    parts = (texts_in(everything(split)) for split in (splits.train, splits.validation, splits.test))
    assert [len({text[2:] for text in texts}) for texts in parts] == [18, 6, 6]


def test_padding_is_no_part_of_the_divergence(reader, tmp_path):
    splits = prepare_whole(reader, saved(tmp_path / "a.json", FORMS["squad.json"]))
    dense = reader(*(batch := everything(splits.test)).inputs)
    padded, real = (
        splits.task.divergence([torch.where(where, 5, logits) for logits in dense], dense, batch)
        for where in (~batch.mask, batch.mask)
    )
    assert padded == 0 < real


def test_contexts_that_are_cut_are_counted(reader, tmp_path):
    splits = prepare_whole(reader, saved(tmp_path / "a.json", FORMS["squad.json"]), max_length=30)
    assert any(warning.startswith("2 contexts were cut") for warning in splits.warnings)


def test_a_broken_file_is_named(reader, tmp_path):
    with pytest.raises(InputError, match="not a valid SQuAD file: KeyError: 'question'"):
        prepare(reader, saved(tmp_path / "a.json", squad(ASKED).replace('"question"', '"q"')))

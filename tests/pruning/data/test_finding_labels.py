"""Labels are found wherever in the file they start, and a column that could hold them is never passed over."""

import json
import random

import pyarrow
import pyarrow.parquet
import pytest
import torch
from torch import nn

from prunery.errors import InputError
from pruning.data.formats import describe
from tests.pruning.data.networks import carrying, everything, network_of, prepare_whole
from tests.pruning.data.samples import TextClassifier, picture, text_network


@pytest.fixture(scope="module")
def texts():
    return carrying(text_network(), labels=["ham", "spam"])


@pytest.fixture
def table(tmp_path):
    def save(rows=300, **columns):
        lines = (
            ",".join(str(cell(row)) for cell in (lambda row: f"text {row}", *columns.values())) for row in range(rows)
        )
        (tmp_path / "data.csv").write_text("\n".join([",".join(["text", *columns]), *lines]), "utf-8")
        return tmp_path / "data.csv"

    return save


def json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


class TestLateRows:
    def test_a_key_after_a_thousand_records(self, texts, tmp_path):
        late = [{"text": "hi", "label": 0}, {"text": "win", "label": 1}]
        with pytest.raises(InputError, match="no label on line 1 of"):
            prepare_whole(texts, json_lines(tmp_path / "data.jsonl", [{"text": "hi"}] * 1100 + late))
        path = json_lines(tmp_path / "data.jsonl", [{"text": ""}] * 1100 + late)
        assert everything(prepare_whole(texts, path).train).target.tolist() == [0, 1]

    def test_a_column_that_starts_blank(self, texts, table):
        with pytest.raises(InputError, match="no label on line 2 of"):
            prepare_whole(texts, table(Urteil=lambda row: row % 2 if row > 250 else ""))

    def test_a_table_sorted_by_its_labels(self, texts, table):
        with pytest.raises(InputError, match="seems to have labels in 'Urteil'"):
            prepare_whole(texts, table(Quelle=lambda row: "web", Urteil=lambda row: int(row > 250)))

    def test_the_first_row_with_several_classes(self, texts, table):
        splits = prepare_whole(texts, table(labels=lambda row: "ham spam" if row == 299 else ["ham", "spam"][row % 2]))
        assert everything(splits.train).target[-3:].tolist() == [[0, 1], [1, 0], [1, 1]]

    def test_the_first_entity(self, tmp_path):
        (path := tmp_path / "data.txt").write_text("it O\nrains O\n\n" * 100 + "in O\nParis B-LOC\n")
        assert (describe(path)["rows"], list(describe(path)["fields"])) == (101, ["tokens", "tags"])

    def test_the_first_image(self, tmp_path):
        rows = [{"image": image, "label": 0} for image in (None, picture("red"), picture("darkred"))]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "data.parquet")
        network = network_of(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.rand(2, 3, 8, 8))
        assert everything(prepare_whole(network, path).train).target.tolist() == [0, 0]


NO_LABELS = {
    "Nummer": lambda row: 1000 + row,
    "user_id": lambda row: random.Random(row).randrange(10**9),
    "Kennung": lambda row: f"{random.Random(row).getrandbits(64):x}",
    "Anmerkung": lambda row: f"remark number {row}",
    "Hinweis": lambda row: f"this is one of only {row % 3} long remarks that are made again and again",
    "Datum": lambda row: f"2024-01-{row % 9 + 10}",
}
LABELS = {
    "stars": lambda row: row % 5 + 1,
    "words": lambda row: ["sehr gut", "schlecht"][row % 2],
    "fractions": lambda row: row / 7,
    "signs": lambda row: [-1, 1][row % 2],
}


@pytest.mark.parametrize("kind", LABELS)
def test_a_column_that_could_be_the_labels_is_asked_about(texts, table, kind):
    path = table(40, **NO_LABELS, Bewertung=LABELS[kind])
    with pytest.raises(InputError, match=r"labels in 'Bewertung'\.\n.*--label-column.*--task agreement"):
        prepare_whole(texts, path)
    assert prepare_whole(texts, path, task="agreement").task.name == "agreement"


@pytest.mark.parametrize("names", [list(NO_LABELS), ["user_id"], ["Anmerkung"]])
def test_ids_dates_and_free_text_are_no_labels(texts, table, names):
    assert prepare_whole(texts, table(40, **{name: NO_LABELS[name] for name in names})).task.name == "agreement"


def test_whole_numbers_that_all_differ_may_be_prices(table):
    model = TextClassifier()
    model.table = nn.Embedding(256, 1)
    with pytest.raises(InputError, match=r"labels in 'Preis'\."):
        prepare_whole(text_network(model), table(40, **NO_LABELS, Preis=lambda row: row * row))


def test_a_class_is_one_however_its_accent_is_typed(table):
    path = table(3, label=lambda row: ["caf\xe9", "tea", "cafe\u0301"][row])
    assert everything(prepare_whole(text_network(), path).train).target.tolist() == [0, 1, 0]

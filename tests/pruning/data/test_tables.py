import csv
import gzip
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import torch
from torch import nn

from prunery.errors import InputError
from pruning.data.formats import describe
from tests.pruning.data.networks import carrying, everything, network_of, prepare, prepare_whole
from tests.pruning.data.samples import pack, text_network, texts_in

ROWS = [('"wow, what a film', 1), ("dull; très dull", 0), ('it is "fine"', 1), ("no, no, no", 0), ('so good"', 1)]


@pytest.fixture(scope="module")
def network():
    return carrying(text_network(), labels=["NEGATIVE", "POSITIVE"])


def delimited(delimiter=",", header=("text", "label"), rows=ROWS, ending="\n", **dialect):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=ending, **dialect).writerows(
        [header, *rows] if header else rows
    )
    return text.getvalue()


def parquet():
    columns = {"idx": range(len(ROWS)), "sentence": [text for text, _ in ROWS], "label": [label for _, label in ROWS]}
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


RAW_TSV = "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
FORMS = {
    "clean.csv": delimited(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "crlf.csv": delimited(ending="\r\n"),
    "cr.csv": delimited(ending="\r"),
    "utf16.csv": delimited().encode("utf-16"),
    "utf16-no-bom.csv": delimited().encode("utf-16-be"),
    "semicolons.csv": delimited(";"),
    "sep-line.csv": "sep=;\n" + delimited(";"),
    "tabs.csv": delimited("\t"),
    "all-quoted.csv": delimited(quoting=csv.QUOTE_ALL),
    "HEADER-CASE.CSV": delimited(header=(" Text", "LABEL ")),
    "blank-rows.csv": "\n" + delimited(ending="\n\n") + ",\n  \n",
    "title.csv": "Reviews, March\nExported by Ann\n\n" + delimited(),
    "padded-title.csv": "Reviews;\n;\n" + delimited(";"),
    "repeated-header.csv": delimited(rows=ROWS[:2]) + delimited(rows=ROWS[2:]),
    "trailing-commas.csv": delimited(ending=",,\n"),
    "pandas-index.csv": delimited(header=("", "label", "text"), rows=[(i, y, x) for i, (x, y) in enumerate(ROWS)]),
    "other-names.csv": delimited(header=("Kritik", "Urteil")),
    "no-header.csv": delimited(header=None),
    "label-names.csv": delimited(rows=[(text, ["negative", "Positive"][label]) for text, label in ROWS]),
    "label-decimals.csv": delimited(";", rows=[(text, f"{label},0") for text, label in ROWS]),
    "stray-quotes.tsv": RAW_TSV,
    "stray-quotes-title.tsv": "Reviews\n" + RAW_TSV,
    "quoted.tsv": delimited("\t"),
    "excel-unicode.txt": delimited("\t", ending="\r\n").encode("utf-16"),
    "no-header.txt": RAW_TSV.partition("\n")[2],
    "no-suffix": delimited(),
    "packed.csv.gz": gzip.compress(delimited().encode()),
    "nul.csv": delimited().replace("dull;", "dull\0;"),
    "total.csv": delimited(rows=[*ROWS, ("Total", 3)]),
    "book.xlsx": workbook(Reviews=[["Reviews"], [], ["Text", "Label"], *ROWS], Sheet2=[]),
    "all-quoted.tsv": delimited("\t", quoting=csv.QUOTE_ALL),
    "clean.jsonl": JSON_LINES,
    "untidy.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "list.json": json.dumps(RECORDS, indent=2),
    "clean.parquet": parquet(),
}


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(network, tmp_path, form):
    path = written(tmp_path / form, FORMS[form])
    batch = everything(prepare_whole(network, path).train)
    assert list(zip(texts_in(batch), batch.target.tolist(), strict=True)) == ROWS
    assert describe(path)["rows"] == len(ROWS)


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_quoted_cell_may_span_lines(network, tmp_path, delimiter):
    path = written(tmp_path / "data.csv", delimited(delimiter, rows=[*ROWS, ("two\nlines", 0)]))
    assert texts_in(everything(prepare_whole(network, path).train))[-2:] == ['so good"', "two\nlines"]


def test_quotes_that_could_enclose_several_lines_are_pointed_out(network, tmp_path):
    splits = prepare_whole(network, written(tmp_path / "data.tsv", 'text\tlabel\n"good\t1\nbad"\t0\n'))
    assert texts_in(everything(splits.train)) == ['"good', 'bad"']
    assert any("first on line 2" in warning for warning in splits.warnings)


FAULTS = {
    "unquoted comma": ("text,label\ngood,1\nbad, very bad,0\nok,1\n", "3 cells on line 3"),
    "unclosed quote": ('text,label\ngood,1\n"bad,0\nok,1\n', "line 3 of data.csv has a stray or unclosed quote"),
    "missing label": ("text,label\ngood,1\nbad,\nok,1\n", "no label on line 3"),
    "word among numbers": ("text,label\ngood,1\nbad,N/A\nok,1\n", "line 3 of data.csv is 'N/A'"),
    "unknown name": ("text,label\ngood,positive\nbad,negativ\nok,positive\n", "nearest to 'negativ' is 'negative'"),
    "out of range": ("text,label\ngood,1\nbad,5\nok,1\n", "such as 5"),
    "two texts": ("title,body,label\ngood one,nice one,1\nbad one,poor one,0\n", "Set input_columns"),
    "two label columns": ("text,label,label\ngood,1,0\nbad,0,1\n", "2 columns named 'label'"),
    "only a header": ("text,label\n", "no rows"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(network, tmp_path, fault):
    content, words = FAULTS[fault]
    with pytest.raises(InputError, match=words):
        prepare_whole(network, written(tmp_path / "data.csv", content))


def test_columns_can_be_named(network, tmp_path):
    path = written(tmp_path / "data.csv", "title,body,label,Verdict\na,b,0,1\nc,d,1,0\n")
    batch = everything(prepare_whole(network, path, input_columns=["body", "title"], label_column="verdict").train)
    assert (texts_in(batch), batch.target.tolist()) == (["ba", "dc"], [1, 0])
    with pytest.raises(InputError, match="Did you mean 'title'"):
        prepare(network, path, input_columns="titel")


@pytest.mark.parametrize("name", ["data.tsv", "data.txt"])
def test_text_alone_is_scored_by_agreement(network, tmp_path, name):
    lines = [text for text, _ in ROWS]
    splits = prepare_whole(network, written(tmp_path / name, "\n".join(["sentence"] * name.endswith("tsv") + lines)))
    assert (splits.task.name, texts_in(everything(splits.train))) == ("agreement", lines)


def test_of_several_sheets_one_has_to_be_named(network, tmp_path):
    book = workbook(Notes=[["Made by Ann"]], Reviews=[["text", "label"], *ROWS])
    path = pack({"train.xlsx": book, "~$train.xlsx": b"lock"}, tmp_path / "data.zip")
    with pytest.raises(InputError, match=r"'Notes', 'Reviews'.*\nSet sheet"):
        prepare(network, path)
    assert texts_in(everything(prepare_whole(network, path, sheet="Reviews").train)) == [text for text, _ in ROWS]


def test_files_in_an_archive_name_the_splits(network, tmp_path):
    members = {"SST/train.tsv": RAW_TSV, "SST/dev.tsv": delimited("\t", rows=ROWS[:3]), "SST/README.txt": "Hello"}
    members["SST/test.tsv"] = "index\tsentence\n0\tunlabelled\n"
    splits = prepare(network, pack({name: text.encode() for name, text in members.items()}, tmp_path / "data.zip"))
    assert (len(splits.train) + len(splits.test), len(splits.validation), splits.task.name) == (5, 3, "classification")


def test_rows_are_padded_to_the_longest_of_the_batch_and_cut_to_max_length(network, tmp_path):
    splits = prepare_whole(network, written(tmp_path / "data.csv", delimited()), max_length=12)
    batch = splits.train.batch([3, 4])
    assert splits.train.lengths.tolist() == [12, 12, 12, 10, 8]
    assert batch.inputs[1].tolist() == [[1] * 10, [1] * 8 + [0] * 2]


def test_a_fixed_length_export_gets_exactly_that_length(tmp_path):
    splits = prepare_whole(text_network(dynamic=(0,)), written(tmp_path / "data.csv", delimited()))
    assert [tensor.shape for tensor in splits.train.batch([4]).inputs] == [(1, 16)] * 2
    assert texts_in(splits.train.batch([0])) == [ROWS[0][0][:16]]


def test_a_model_without_a_tokenizer_says_how_to_add_one(network, tmp_path):
    bare = type(network)(network.module, network.signature)
    with pytest.raises(InputError, match="carries no tokenizer"):
        prepare(bare, written(tmp_path / "data.csv", delimited()))


class TestNumbers:
    @pytest.fixture(scope="class")
    @staticmethod
    def regressor():
        return network_of(nn.Linear(2, 1), torch.rand(2, 2))

    @pytest.mark.parametrize(
        "content", ["a,b,target\n1.5,2,0.25\n-3,1e2,1.125\n", "a;b;target\n1,5;2;0,25\n-3;1E2;1,125"]
    )
    def test_features_and_targets(self, regressor, tmp_path, content):
        splits = prepare_whole(regressor, written(tmp_path / "data.csv", content))
        batch = everything(splits.train)
        assert (batch.inputs[0].tolist(), batch.target.tolist()) == ([[1.5, 2], [-3, 100]], [[0.25], [1.125]])
        assert splits.task.name == "regression"

    def test_every_split_gives_its_features_in_the_training_datas_order(self, regressor, tmp_path):
        data = written(tmp_path / "a.csv", "a,b,target\n1,2,0.5\n3,4,0.5\n")
        other = written(tmp_path / "b.csv", "Target,B,A,note\n0.5,6,5,hello\n")
        assert everything(prepare(regressor, data, test=other).test).inputs[0].tolist() == [[5, 6]]

    def test_a_comma_that_may_mark_thousands_is_refused(self, regressor, tmp_path):
        with pytest.raises(InputError, match="'1,250' on line 2"):
            prepare_whole(regressor, written(tmp_path / "data.csv", "a;b;target\n1,250;2;3\n4;5;6\n"))

"""A table is read as it was meant, or the job stops and names the option that settles it."""

import sys

import pytest
import torch
from torch import nn

from prunery.errors import InputError
from pruning.data.formats import describe
from pruning.data.text.tokens import TextEncoder
from tests.pruning.data.networks import carrying, everything, network_of, prepare, prepare_whole
from tests.pruning.data.samples import TextClassifier, text_network, texts_in


@pytest.fixture(scope="module")
def texts():
    return carrying(text_network(), labels=["ham", "spam"])


@pytest.fixture(scope="module")
def numbers():
    return {width: network_of(nn.Linear(width, 1), torch.rand(2, width)) for width in (2, 4)}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def text_rows(network, path, **options):
    batch = everything(prepare_whole(network, path, **options).train)
    return list(zip(texts_in(batch), batch.target.tolist(), strict=True))


def number_rows(network, path, **options):
    batch = everything(prepare_whole(network, path, **options).train)
    return torch.column_stack([batch.inputs[0], batch.target]).tolist()


@pytest.mark.parametrize(
    "content",
    [
        "text,spam\nbuy now,spam\ntext,ham\n",
        "text,label\nbuy now,1\ntext,0\n",
        "Nachricht,Urteil\nbuy now,spam\ntext,ham\n",
        "0,1\nbuy now,1\ntext,0\n",
        ",text,label\n0,buy now,1\n1,text,0\n",
        "buy now,spam\ntext,ham\n",
        "buy now\tspam\ntext\tham\n",
    ],
)
def test_a_header_is_told_from_a_first_row(texts, saved, content):
    assert text_rows(texts, saved(content)) == [("buy now", 1), ("text", 0)]


@pytest.mark.parametrize("first", ["meh", "it was neither good nor bad"])
def test_a_first_label_that_does_not_recur_is_kept(saved, first):
    three = TextClassifier()
    three.table = nn.Embedding(256, 3)
    network = text_network(three)
    network = carrying(network, labels=["bad", "fair", "good"]) if first == "meh" else network
    path = saved(f"{first}\tfair\n" + "a fine film indeed\tgood\nwhat a dull film\tbad\n" * 3, "data.tsv")
    assert text_rows(network, path)[:2] == [(first, 1), ("a fine film indeed", 2)]


@pytest.mark.parametrize("header", [",0,1,2,3,label", "id,a,b,c,d,target", "Unnamed: 0,0,1,2,3,score"])
def test_pandas_headers(numbers, saved, header):
    rows = number_rows(numbers[4], saved(f"{header}\n0,1.5,2,3,4,0.5\n1,5,6,7,8,2.5\n"))
    assert rows == [[1.5, 2, 3, 4, 0.5], [5, 6, 7, 8, 2.5]]


ASKED = {
    "a feature named score": (
        "age,score,default\n30,7,0.5\n40,6,1.5\n",
        "label_column",
        {"label_column": "default"},
        [[30, 7, 0.5], [40, 6, 1.5]],
    ),
    "a coordinate named y": ("x,y,z\n1,2,2.5\n", "label_column", {"label_column": "z"}, [[1, 2, 2.5]]),
    "points for thousands": (
        "a;b;target\n1.200;950;12.500\n",
        "decimal",
        {"decimal": ","},
        [[1200, 950, 12500]],
    ),
    "points for decimals": ("a;b;target\n1.250;950;12.500\n", "decimal", {"decimal": "."}, [[1.25, 950, 12.5]]),
    "points beside commas": ("a;b;target\n1.200;0,5;7\n", "decimal", {"decimal": ","}, [[1200, 0.5, 7]]),
    "commas for thousands": ('a,b,target\n"1,250",0.5,7\n', "decimal", {"decimal": "."}, [[1250, 0.5, 7]]),
    "years as names": ("2019,2020,target\n1,2,2.5\n", "header", {"header": True}, [[1, 2, 2.5]]),
    "a row that counts from 0": (
        "0,1,2\n3,4,5\n",
        "header",
        {"header": False, "label_column": "3"},
        [[0, 1, 2], [3, 4, 5]],
    ),
    "a title of numbers": (
        "Run,7,8\nu,v,w\n1,2,2.5\n3,4,5\n",
        "header",
        {"skip_rows": 1, "label_column": "w"},
        [[1, 2, 2.5], [3, 4, 5]],
    ),
    "spaces": ("a b target\n1 2 2.5\n", "input_columns", {"delimiter": " "}, [[1, 2, 2.5]]),
}


@pytest.mark.parametrize("case", ASKED)
def test_an_option_settles_what_the_file_leaves_open(numbers, saved, case):
    content, option, answer, rows = ASKED[case]
    path = saved(content)
    assert describe(path)["format"] == "table"
    with pytest.raises(InputError) as asked:
        prepare_whole(numbers[2], path)
    assert option in asked.value.remedy
    assert number_rows(numbers[2], path, **answer) == rows


def test_two_delimiters_that_fit_are_asked_about(texts, saved):
    path = saved("hi, you;ham\nwin, now;spam\n")
    with pytest.raises(InputError, match="Set delimiter"):
        prepare_whole(texts, path)
    assert text_rows(texts, path, delimiter=";") == [("hi, you", 0), ("win, now", 1)]


@pytest.mark.parametrize(
    "content",
    [
        "a,b,target\n1.250,1200,2.5\n",
        "a;b;target\n1.250;1200;2.5\n",
        "a;b;target\n1,250;1.200,0;2,5\n",
        'a,b,target\n1.25,"1,200.00",2.5\n',
        "y,a,b\n2.5,1.25,1200\n",
        "a,b,score\n1.25,1200,2.5\n",
        "a,target,b\n1.25,2.5,1200\n",
    ],
)
def test_what_has_one_reading_needs_no_option(numbers, saved, content):
    assert number_rows(numbers[2], saved(content)) == [[1.25, 1200, 2.5]]


@pytest.mark.parametrize(
    "content",
    [
        "a,b,target\n1,2,3\n4,5,6\nTotal,7,9\n",
        "id,a,b,target\n1,1,2,3\nSubtotal,1,2,3\n2,4,5,6\nGrand total:,5,7,9\nAverage,2.5,3.5,4.5\n",
        "shop,a,b,target\nNorth,1,2,3\nSouth,4,5,6\n\nSumme,5,7,9\n",
        "a,b,target\n1,2,3\n4,5,6\n,TOTAL,9\n",
    ],
)
def test_a_summary_row_is_skipped_with_a_note(numbers, saved, content):
    assert number_rows(numbers[2], saved(content), input_columns=["a", "b"]) == [[1, 2, 3], [4, 5, 6]]
    warnings = prepare_whole(numbers[2], saved(content), input_columns=["a", "b"]).warnings
    assert any("is a summary" in warning for warning in warnings)


def test_a_text_or_a_class_may_be_called_average(texts, numbers, saved):
    assert len(text_rows(texts, saved("text,label\nmean,0\ngood,1\nbad,0\ntotal,1\n"))) == 4
    content = "label,a,b\n" + "good,1,2\n" * 250 + "average,3,4\naverage,5,6\n"
    assert len(number_rows(numbers[2], saved(content), label_map={"good": 1, "average": 0})) == 252


@pytest.mark.parametrize("header", ["a,b,target", "0,1,target"])
def test_the_test_files_features_are_matched_by_name(numbers, saved, header):
    first, second, _ = header.split(",")
    data, test = saved(f"{header}\n1,2,0.5\n3,4,0.5\n"), saved(f"{second},{first},target\n6,5,0.5\n", "other.csv")
    assert everything(prepare(numbers[2], data, test=test, header=True).test).inputs[0].tolist() == [[5, 6]]


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "хороший фильм"), ("cp1253", "καλή ταινία")])
def test_another_alphabet_is_refused_until_its_encoding_is_named(texts, saved, encoding, text):
    path = saved(f"text,label\n{text},1\nbad,0\n".encode(encoding))
    with pytest.raises(InputError, match="set encoding"):
        prepare_whole(texts, path)
    assert text_rows(texts, path, encoding=encoding) == [(text, 1), ("bad", 0)]


def test_unread_labels_stop_the_job_unless_agreement_is_asked_for(texts, saved):
    path = saved("text,first,second\nhi,0,1\nwin,1,0\n")
    with pytest.raises(InputError, match="seems to have labels in 'first', 'second'"):
        prepare_whole(texts, path)
    assert prepare_whole(texts, path, task="agreement").task.name == "agreement"
    labelled = saved("text,label\nhi,0\nwin,1\n", "test.csv")
    assert prepare(texts, path, labelled, labelled).task.name == "classification"
    assert prepare_whole(texts, saved("text,by,year\nhi,Ann,2020\nwin,Bo,2021\n")).task.name == "agreement"


def test_the_choices_are_announced(texts, saved):
    prepare_whole(texts, saved("id,review,rating\n7,hi,0\n8,win,1\n"), say=(lines := []).append)
    assert lines == [
        "data.csv: input 'review'; labels 'rating'",
        "Task: classification, scored by accuracy; the labels are numbers",
    ]


class TestScale:
    def test_a_cell_of_a_million_digits(self, texts, saved):
        # Matching a number in quadratic time would take hours, far past the tests' timeout.
        path = saved("text,label\n" + "1" * 10**6 + " apples,1\nbad,0\n")
        assert text_rows(texts, path, max_length=8) == [("1" * 8, 1), ("bad", 0)]

    def test_the_tokenizer_sees_only_the_start_of_a_long_line(self, texts, saved, monkeypatch):
        seen, encode = [], TextEncoder._encode
        monkeypatch.setattr(TextEncoder, "_encode", lambda self, x, special: seen.extend(x) or encode(self, x, special))
        assert text_rows(texts, saved("text,label\n" + "word " * 10**5 + ",1\n"), max_length=9) == [("word word", 1)]
        assert max(map(len, seen)) == 900

    def test_ten_times_the_columns_take_ten_times_the_steps(self, saved):
        def steps(width):
            network, count = network_of(nn.Linear(width, 1), torch.rand(2, width)), 0
            content = ",".join(f"f{n}" for n in range(width)) + ",target\n" + ("2.5," * width + "1.5\n") * 3

            def trace(frame, event, argument):
                nonlocal count
                count += 1
                return trace if "tables" in frame.f_code.co_filename else None

            sys.settrace(trace)
            try:
                prepare(network, saved(content), test=saved(content + "\n", "other.csv"))
            finally:
                sys.settrace(None)
            return count

        assert steps(1000) < 11 * steps(100)

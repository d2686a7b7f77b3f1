import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import nn

from prunery.errors import InputError
from tests.pruning.data.networks import carrying, dense_metric, everything, items_of, network_of, prepare_whole, save
from tests.pruning.data.samples import TextClassifier, colour_network, pack, picture, text_network

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(200, 4)).astype(np.float32)
MARKS = (LOGITS + RANDOM.normal(size=LOGITS.shape) > 0).astype(np.float32)
NAMES = ["red", "green", "blue"]


@pytest.mark.parametrize("last", [nn.Hardtanh(-99, 99), nn.Sigmoid()])
def test_f1_matches_scikit_learn(tmp_path, last):
    network = network_of(last, torch.rand(2, 4))
    splits = prepare_whole(network, save(tmp_path / "a.npz", x=LOGITS, y=MARKS))
    expected = 100 * f1_score(MARKS, LOGITS > 0, average="micro")
    assert (splits.task.name, dense_metric(network, splits)) == ("multi-label", pytest.approx(expected))
    outputs = network(*(batch := everything(splits.test)).inputs)
    loss = F.binary_cross_entropy_with_logits(batch.inputs[0], batch.target)
    torch.testing.assert_close(splits.task.label_loss(outputs, batch), loss)
    # A softmax would not notice that every class has become more likely.
    assert splits.task.divergence(network(batch.inputs[0] + 1), outputs, batch) > 0.05
    splits.task.check_dense(items_of(network, splits))
    swapped = prepare_whole(network, save(tmp_path / "b.npz", x=LOGITS, y=MARKS[:, ::-1]))
    with pytest.raises(InputError, match="another order"):
        swapped.task.check_dense(items_of(network, swapped))


@pytest.fixture(scope="module")
def texts():
    model = TextClassifier()
    model.table = nn.Embedding(256, 3)
    return carrying(text_network(model), labels=NAMES)


def records(*labels):
    return "\n".join(json.dumps({"text": "some text", "labels": each}) for each in labels)


FORMS = {
    "columns.csv": "id,text,Blue,red,green\n7,one,1,1,0\n8,two,0,0,1\n9,three,0,0,0\n",
    "bars.csv": "text,labels\none,red|blue\ntwo,green\nthree,\n",
    "spaces.csv": "text,colours\none,red blue\ntwo,green\nthree,\n",
    "numbers.tsv": "text\tlabels\none\t0,2\ntwo\t1\nthree\t\n",
    "printed.tsv": "text\tlabels\none\t['red' 'blue']\ntwo\t['green']\nthree\t[]\n",
    "marks.csv": "text,label\none,[1 0 1]\ntwo,[0 1 0]\nthree,[0 0 0]\n",
    "names.jsonl": records(["blue", "red"], ["green"], []),
    "numbers.jsonl": records([0, 2], [1], []),
    "marks.jsonl": records([1.0, 0.0, 1.0], [0, 1, 0], [0, 0, 0]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_table_gives_the_same_marks(texts, tmp_path, name):
    (path := tmp_path / name).write_text(FORMS[name])
    splits = prepare_whole(texts, path)
    assert splits.task.name == "multi-label"
    assert everything(splits.test).target.tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_a_decimal_comma_is_no_list_and_an_unknown_class_is_named(texts, tmp_path):
    (path := tmp_path / "a.csv").write_text("text;label\none;1,0\ntwo;2,0\n")
    assert everything(prepare_whole(texts, path).test).target.tolist() == [1, 2]
    (path := tmp_path / "a.jsonl").write_text(records(["red"], ["red", "pink"]))
    with pytest.raises(InputError, match=r"line 2 of a\.jsonl"):
        prepare_whole(texts, path)


def test_a_stray_cell_in_the_column_of_a_class_is_named(texts, tmp_path):
    (path := tmp_path / "a.csv").write_text(FORMS["columns.csv"].replace("two,0", "two,n/a"))
    with pytest.raises(InputError, match=r"'Blue' on line 3 of a\.csv is 'n/a'"):
        prepare_whole(texts, path)


def test_a_table_gives_pictures_several_labels(tmp_path):
    members = {"a.png": picture("yellow"), "b.png": picture("blue"), "c.png": picture("red")}
    members["train.csv"] = b"image_name,tags\na,red green\nb,blue\nc,red\n"
    splits = prepare_whole(carrying(colour_network(), labels=NAMES), pack(members, tmp_path / "a.zip"))
    assert everything(splits.test).target.tolist() == [[1, 1, 0], [0, 0, 1], [1, 0, 0]]

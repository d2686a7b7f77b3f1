import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score, r2_score
from torch import nn

from prunery.errors import InputError
from pruning.data.text import tokens
from pruning.tasks.intervals import compare
from tests.pruning.data.networks import dense_metric, everything, items_of, network_of, prepare_whole, save
from tests.pruning.data.samples import byte_tokenizer, pack, picture, text_network, texts_in

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.normal(size=(200, 4)).astype(np.float32)


class Same(nn.Module):
    """The data is the model's answer."""

    def forward(self, x):
        return x * 1


@pytest.fixture(scope="module")
def scorer():
    return network_of(Same(), torch.rand(2, 4))


class TestClassification:
    def test_accuracy_and_divergence(self, scorer, tmp_path):
        labels = np.where(np.arange(200) < 150, SCORES.argmax(1), SCORES.argmin(1))
        splits = prepare_whole(scorer, save(tmp_path / "data.npz", x=SCORES, y=labels))
        assert dense_metric(scorer, splits) == 75
        splits.task.check_dense(items_of(scorer, splits))
        ours, dense = torch.from_numpy(SCORES).flip(0), torch.from_numpy(SCORES)
        expected = 16 * F.kl_div((ours / 4).log_softmax(1), (dense / 4).softmax(1), reduction="batchmean")
        torch.testing.assert_close(splits.task.divergence([ours], [dense], everything(splits.test)), expected)

    def test_a_final_softmax_changes_nothing(self, scorer, tmp_path):
        path, logits = save(tmp_path / "data.npz", x=SCORES, y=SCORES.argmax(1)), torch.from_numpy(SCORES)
        plain, soft = prepare_whole(scorer, path), prepare_whole(network_of(nn.Softmax(1), torch.rand(2, 4)), path)
        batch = everything(plain.test)
        torch.testing.assert_close(
            soft.task.divergence([logits.flip(0).softmax(1)], [logits.softmax(1)], batch),
            plain.task.divergence([logits.flip(0)], [logits], batch),
        )

    @pytest.mark.parametrize("last", [Same(), nn.Sigmoid()])
    def test_one_score_is_yes_or_no(self, tmp_path, last):
        network = network_of(last, torch.rand(2, 1))
        splits = prepare_whole(network, save(tmp_path / "data.npz", x=SCORES[:, :1] + 2, y=SCORES[:, 0] > -2))
        assert (splits.task.name, dense_metric(network, splits)) == ("classification", 100)

    @pytest.mark.parametrize(
        ("x", "y", "words"),
        [
            (SCORES, (SCORES.argmax(1) + 1) % 4, "another order"),
            (SCORES + np.array([9, 0, 0, 0]), SCORES.argmax(1), "same class"),
            (SCORES, SCORES.argmax(1)[::-1], "other rows"),
        ],
    )
    def test_near_chance_is_diagnosed(self, scorer, tmp_path, x, y, words):
        splits = prepare_whole(scorer, save(tmp_path / "data.npz", x=x, y=y))
        with pytest.raises(InputError, match=words):
            splits.task.check_dense(items_of(scorer, splits))


class TestAgreement:
    def test_classes_are_compared_and_labels_ignored_on_request(self, scorer, tmp_path):
        splits = prepare_whole(scorer, save(tmp_path / "data.npz", x=SCORES, y=np.full(200, 99)), task="agreement")
        changed = torch.from_numpy(np.concatenate([-SCORES[:20], SCORES[20:]]))
        assert (
            splits.task.metric(splits.task.collect([changed], everything(splits.test)), items_of(scorer, splits)) == 90
        )

    def test_other_outputs_are_compared_by_explained_variance(self, tmp_path):
        network, x = network_of(Same(), torch.rand(2, 5, 4)), SCORES.reshape(40, 5, 4)
        splits = prepare_whole(network, save(tmp_path / "data.npz", x=x))
        task, batch, dense = splits.task, everything(splits.test), items_of(network, splits)
        assert (task.name, task.metric(dense, dense)) == ("output-agreement", 100)
        ours = task.collect([torch.from_numpy(0.7 * x)], batch)
        assert task.metric(ours, dense) == pytest.approx(100 * r2_score(x.reshape(-1, 4), 0.7 * x.reshape(-1, 4)))
        assert task.metric(task.collect([torch.full(x.shape, math.nan)], batch), dense) == 0


class TestRegression:
    def test_error_and_drop(self, scorer, tmp_path):
        splits = prepare_whole(scorer, save(tmp_path / "data.npz", x=SCORES, y=SCORES + 0.5))
        assert (splits.task.name, dense_metric(scorer, splits)) == ("regression", pytest.approx(0.5))
        assert splits.task.drop(0.5, 0.6) == pytest.approx(20)
        assert math.isfinite(splits.task.drop(0, 0.6))
        splits.task.check_dense(items_of(scorer, splits))

    def test_labels_on_another_scale_are_caught(self, scorer, tmp_path):
        splits = prepare_whole(scorer, save(tmp_path / "data.npz", x=SCORES, y=SCORES * 10 + 100))
        with pytest.raises(InputError, match="always answering the mean"):
            splits.task.check_dense(items_of(scorer, splits))


class TestSegmentation:
    MASK = RANDOM.integers(0, 3, (8, 8), np.uint8)
    PHOTO = picture(np.eye(3, dtype=np.uint8)[MASK] * 255)

    @pytest.fixture(scope="class")
    @staticmethod
    def segmenter():
        return network_of(Same(), torch.rand(2, 3, 8, 8))

    @pytest.mark.parametrize("form", ["plain", "channel", "one-hot", "void"])
    def test_miou_matches_scikit_learn(self, segmenter, tmp_path, form):
        x = RANDOM.normal(size=(6, 3, 8, 8))
        y = (x + RANDOM.normal(size=x.shape)).argmax(1)
        real = RANDOM.random(y.shape) < (0.7 if form == "void" else 1)
        saved = {"channel": y[:, None], "one-hot": np.eye(3)[y].transpose(0, 3, 1, 2)}.get(form, np.where(real, y, 255))
        splits = prepare_whole(segmenter, save(tmp_path / "data.npz", x=x, y=saved))
        expected = 100 * jaccard_score(y[real], x.argmax(1)[real], average="macro")
        assert (splits.task.name, dense_metric(segmenter, splits)) == ("segmentation", pytest.approx(expected))
        splits.task.check_dense(items_of(segmenter, splits))

    @pytest.mark.parametrize(
        ("image", "mask", "mode"),
        [
            ("images/a.png", "masks/a.png", "L"),
            ("JPEGImages/a.png", "SegmentationClass/a.PNG", "P"),
            ("a.png", "a_mask.png", "RGB"),
            ("set/images/train/a.png", "set/labels/train/a.png", "L"),
        ],
    )
    def test_every_layout_of_masks(self, segmenter, tmp_path, image, mask, mode):
        drawn = Image.fromarray(self.MASK).convert(mode)
        if mode == "P":
            drawn.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        splits = prepare_whole(segmenter, pack({image: self.PHOTO, mask: picture(drawn)}, tmp_path / "data.zip"))
        assert everything(splits.test).target[0].tolist() == self.MASK.tolist()
        assert dense_metric(segmenter, splits) == 100

    def test_black_and_white_masks_and_a_coarser_output(self, tmp_path):
        model = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(3, 1, 1))
        model[1].weight.data.fill_(1)
        model[1].bias.data.fill_(-1.5)
        half = picture(np.repeat(np.array([[0] * 4 + [255] * 4], np.uint8), 8, axis=0))
        network = network_of(model, torch.rand(2, 3, 8, 8))
        splits = prepare_whole(network, pack({"images/a.png": half, "masks/a.png": half}, tmp_path / "data.zip"))
        assert (everything(splits.test).target.sum(), dense_metric(network, splits)) == (32, 100)

    @pytest.mark.parametrize(
        ("name", "mask", "words"),
        [
            ("a", PHOTO, "in colour"),
            ("a", picture(MASK * 50), "such as 100"),
            ("a", picture(MASK[:4]), "is 4x8, but its image is 8x8"),
            ("b", picture(MASK), "No mask"),
        ],
        ids=["colours", "range", "shape", "name"],
    )
    def test_a_faulty_mask_is_named(self, segmenter, tmp_path, name, mask, words):
        with pytest.raises(InputError, match=words):
            prepare_whole(segmenter, pack({"images/a.png": self.PHOTO, f"masks/{name}.png": mask}, tmp_path / "a.zip"))


class TestLanguageModelling:
    TEXT = "aaaa bbbb  cccc\n\ndddd ééé " * 9

    class Repeater(nn.Module):
        """Expects each token again. With `peeking` it sees the later ones too."""

        def __init__(self, peeking=False):
            super().__init__()
            self.table, self.peeking = nn.Embedding.from_pretrained(5 * torch.eye(256)), peeking

        def forward(self, input_ids):
            logits = self.table(input_ids)
            return logits + logits.mean(1, keepdim=True) if self.peeking else logits

    @pytest.fixture(scope="class")
    @classmethod
    def repeater(cls):
        return text_network(cls.Repeater(), inputs=1)

    def test_plain_text_is_packed_and_scored(self, repeater, tmp_path, monkeypatch):
        monkeypatch.setattr(tokens, "_CHARACTERS_AT_ONCE", 20)
        (path := tmp_path / "story.txt").write_bytes(self.TEXT.replace("\n", "\r\n").encode("utf-16"))
        splits, ids = prepare_whole(repeater, path, max_length=32), torch.tensor(byte_tokenizer().encode(self.TEXT).ids)
        batch = everything(splits.test)
        assert torch.equal(batch.inputs[0][batch.mask], ids)
        losses = [
            F.cross_entropy(5 * F.one_hot(row[:-1], 256).float(), row[1:], reduction="none") for row in ids.split(32)
        ]
        assert splits.task.metric_name == "perplexity"
        assert dense_metric(repeater, splits) == pytest.approx(math.exp(torch.cat(losses).mean()), rel=1e-5)

    def test_a_tables_labels_are_no_concern_of_a_language_model(self, repeater, tmp_path):
        (path := tmp_path / "data.csv").write_text("text,label\naaaa,1\nbb,0\n")
        splits = prepare_whole(repeater, path)
        assert (splits.task.name, texts_in(everything(splits.test))) == ("language-modelling", ["aaaa", "bb"])

    def test_token_arrays_count_as_text_only_if_the_model_predicts_them(self, repeater, tmp_path):
        runs, noise = np.repeat(RANDOM.integers(0, 256, (4, 2)), 8, axis=1), RANDOM.integers(0, 256, (4, 16))
        assert prepare_whole(repeater, save(tmp_path / "a.npz", x=runs)).task.name == "language-modelling"
        assert prepare_whole(repeater, save(tmp_path / "b.npz", x=noise)).task.name == "output-agreement"

    def test_a_token_that_is_ruled_out_by_minus_infinity_keeps_the_task(self, tmp_path):
        (path := tmp_path / "story.txt").write_text(self.TEXT, encoding="utf-8")
        model = self.Repeater()
        model.table.weight[:, 255] = -torch.inf
        assert prepare_whole(text_network(model, inputs=1), path).task.name == "language-modelling"

    def test_a_model_that_sees_ahead_has_no_perplexity(self, tmp_path):
        (path := tmp_path / "story.txt").write_text(self.TEXT, encoding="utf-8")
        network = text_network(self.Repeater(peeking=True), inputs=1)
        assert prepare_whole(network, path).task.name == "output-agreement"
        with pytest.raises(InputError, match="from the earlier ones alone"):
            prepare_whole(network, path, task="language-modelling")


PLUGIN = """
from dataclasses import dataclass
from pruning.tasks import Task

@dataclass(frozen=True)
class TopTwo(Task):
    name, metric_name = "top-two", "top-2 accuracy"
    output: int

    @classmethod
    def configure(cls, evidence):
        return cls(evidence.output) if evidence.labels else None

    def divergence(self, outputs, dense_outputs, batch):
        return (outputs[self.output] - dense_outputs[self.output]).square().mean()

    def collect(self, outputs, batch):
        return (outputs[self.output].topk(2).indices == batch.target[:, None]).any(1).tolist()

    def metric(self, items, dense_items):
        return 100 * sum(items) / len(items)
"""


def test_an_operator_installs_a_task_through_an_entry_point(scorer, tmp_path, monkeypatch):
    path = save(tmp_path / "data.npz", x=SCORES, y=SCORES.argsort(1)[np.arange(200), np.arange(200) % 4])
    with pytest.raises(InputError, match="no task 'top-two'"):
        prepare_whole(scorer, path, task="top-two")
    package = {
        "top_two.py": PLUGIN.encode(),
        "top_two-1.dist-info/METADATA": b"Name: top-two\nVersion: 1\n",
        "top_two-1.dist-info/entry_points.txt": b"[prunery.tasks]\ntop-two = top_two:TopTwo\n",
    }
    monkeypatch.syspath_prepend(pack(package, tmp_path / "site"))
    splits = prepare_whole(scorer, path, task="top-two")
    result = compare(splits.task, items := items_of(scorer, splits), items, seed=0)
    assert result.metric_interval[0] < result.metric == 50 < result.metric_interval[1]


def test_a_misspelt_task_gets_the_nearest_name(scorer, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'language-modelling'"):
        prepare_whole(scorer, tmp_path / "data.npz", task="language_modeling")

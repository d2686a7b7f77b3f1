"""Embeddings, and telling them from class scores."""

import csv
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from sklearn.neighbors import NearestNeighbors
from torch import nn

import prunery
from prunery.errors import InputError
from pruning.scoring import Rows
from pruning.tasks.intervals import compare
from pruning.tasks.neighbours import neighbour_recall
from search.local import LocalJob
from search.spec import JobSpec
from search.steps import StepContext
from tests.pruning.data.networks import dense_metric, everything, items_of, network_of, prepare, prepare_whole, save
from tests.pruning.data.samples import byte_tokenizer, pack, picture, text_network, texts_in

RANDOM = np.random.default_rng(0)


class Letters(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(256, 12)
        self.mlp = nn.Sequential(nn.Linear(12, 512), nn.ReLU(), nn.Linear(512, 12))

    def forward(self, input_ids, attention_mask):
        tokens = (x := self.table(input_ids)) + self.mlp(x)
        return {"tokens": tokens, "sentence_embedding": (tokens * attention_mask[..., None]).sum(1)}


def embed(module, texts):
    rows = (torch.tensor([encoding.ids]) for encoding in byte_tokenizer().encode_batch(list(texts)))
    with torch.no_grad():
        return F.normalize(torch.cat([module(ids, torch.ones_like(ids))["sentence_embedding"] for ids in rows]))


def scored_pairs(count):
    """The more letters two texts share, the higher their score."""
    rows = []
    for shared in RANDOM.integers(0, 10, count).tolist():
        first, other = ("".join(RANDOM.choice(list("abcdefghijklmnop"), 10)) for _ in range(2))
        rows.append((first, first[:shared] + other[shared:] + "z", shared / 2))
    return rows


PAIRS = scored_pairs(300)


def spearman_of(module, rows):
    first, second, scores = zip(*rows, strict=True)
    return 100 * spearmanr((embed(module, first) * embed(module, second)).sum(1), scores).statistic


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def letters():
    return text_network(Letters())


@pytest.mark.parametrize("header", [[], [("sentence1", "sentence2", "score")], [("left", "right", "similarity")]])
def test_scored_pairs_give_spearman(letters, tmp_path, header):
    lines = []
    splits = prepare_whole(letters, write(tmp_path / "pairs.csv", header + PAIRS), say=lines.append)
    assert dense_metric(letters, splits) == pytest.approx(spearman_of(Letters(), PAIRS), abs=0.01)
    assert lines[-1].startswith("Task: similarity, scored by Spearman on the output 'sentence_embedding'; the labels")
    splits.task.check_dense(items_of(letters, splits))


def test_the_texts_of_a_pair_are_split_and_drawn_together(letters, tmp_path):
    splits = prepare(letters, write(tmp_path / "pairs.csv", PAIRS))
    drawn = np.concatenate(Rows.sample(splits.validation, 41, 8, None, 0).chunks)
    batches = [*map(everything, (splits.train, splits.validation, splits.test)), splits.validation.batch(drawn)]
    assert [len(batch.target) for batch in batches] == [360, 120, 120, 40]
    assert all(set(batch.target[:, 0].unique(return_counts=True)[1].tolist()) == {2} for batch in batches)


def test_distances_are_not_taken_for_similarities(letters, tmp_path):
    splits = prepare_whole(letters, write(tmp_path / "pairs.csv", [(a, b, 5 - score) for a, b, score in PAIRS]))
    with pytest.raises(InputError, match="distances"):
        splits.task.check_dense(items_of(letters, splits))


def test_pairs_with_other_labels_stop_the_job(letters, tmp_path):
    path = write(tmp_path / "nli.csv", [("premise", "hypothesis", "label"), *[("a b", "c d", "neutral")] * 3])
    with pytest.raises(InputError, match="are not scores"):
        prepare_whole(letters, path)
    assert texts_in(everything(prepare_whole(letters, path, task="embedding").test))[:2] == ["a b", "c d"]


def test_a_job_reports_spearman_and_neighbour_recall_on_unseen_pairs(tmp_path):
    ids, model = torch.ones(2, 8, dtype=torch.long), Letters().eval()
    axes, extras = {"input_ids": [1], "attention_mask": [1]}, {"tokenizer.json": byte_tokenizer().to_str()}
    exported = prunery.export(model, (ids, ids.clone()), tmp_path / "dense.pt2", dynamic=axes, extras=extras)
    spec = JobSpec(goal={"macs": 0.2}, budget={"trials": 1}, fine_tune=False)
    job = LocalJob(spec, exported, tmp_path, StepContext(threads=1))
    # The first of these was trained on the other way round. The second pairs two known texts anew.
    test = [(PAIRS[0][1], PAIRS[0][0], 1), (PAIRS[1][0], PAIRS[2][0], 0.5), *PAIRS[200:]]
    job.prepare(write(tmp_path / "train.csv", PAIRS[:200]), test=write(tmp_path / "test.csv", test))
    report = job.verify(job.search())

    pruned, texts = torch.export.load(job.best / "model.pt2").module(), [text for row in test[1:] for text in row[:2]]
    assert (report.metric_name, report.samples) == ("Spearman", 202)
    expected = spearman_of(model, test[1:]), spearman_of(pruned, test[1:])
    assert (report.dense.metric, report.pruned.metric) == pytest.approx(expected, abs=0.01)
    recall = 100 * recall_by_scikit_learn(embed(pruned, texts), embed(model, texts))
    saved = json.loads((job.best / "report.json").read_text())["pruned"]["other_metrics"]
    assert saved.keys() == {"neighbour recall", "old index recall"}
    assert saved["neighbour recall"] == pytest.approx(recall, abs=0.1)


def recall_by_scikit_learn(ours, dense):
    found = (NearestNeighbors(n_neighbors=10, metric="cosine").fit(x).kneighbors()[1] for x in (ours, dense))
    return np.mean([len(set(a) & set(b)) / 10 for a, b in zip(*found, strict=True)])


def test_neighbour_recall_matches_scikit_learn_and_has_an_interval(letters, tmp_path):
    (path := tmp_path / "texts.txt").write_text("\n".join(first for first, _, _ in PAIRS))
    splits = prepare_whole(letters, path)
    dense = letters(*(batch := everything(splits.test)).inputs)[1].detach()
    ours = dense + 3 * torch.randn(dense.shape, generator=torch.Generator().manual_seed(0))
    result = compare(splits.task, splits.task.collect([None, ours], batch), items_of(letters, splits), seed=0)
    assert (splits.task.name, result.dense_metric) == ("embedding", 100)
    assert result.metric == pytest.approx(100 * recall_by_scikit_learn(ours, dense), abs=0.1)
    assert 0 < result.drop_interval[0] < result.drop < result.drop_interval[1] < result.drop + 3


def test_repeated_samples_are_each_others_neighbours_in_any_order():
    dense = np.repeat(np.eye(5, dtype=np.float32), 30, axis=0)
    assert neighbour_recall(*[dense + 1e-7 * RANDOM.random(dense.shape, np.float32)] * 2, dense).min() == 1


class Unit(nn.Module):
    def forward(self, x):
        return F.normalize(x)


@pytest.mark.parametrize("last", [Unit(), nn.Identity()])
@pytest.mark.parametrize("folder", ["{}", "person {}"])
def test_a_folder_for_each_identity_gives_the_embedding_task(tmp_path, last, folder):
    torch.manual_seed(0)
    network = network_of(nn.Sequential(nn.Flatten(), nn.Linear(192, 16), last), torch.rand(2, 3, 8, 8))
    faces = RANDOM.integers(0, 250, (8, 8, 8, 3), np.uint8)
    members = {f"{folder.format(n % 8)}/{n}.png": picture(faces[n % 8] + n // 8) for n in range(48)}
    splits = prepare_whole(network, pack(members, tmp_path / "faces.zip"))
    items = items_of(network, splits)
    assert (splits.task.name, splits.task.other_metrics(items, items)) == (
        "embedding",
        {"precision at 1": 100, "old index recall": 100},
    )


class Backbone(nn.Conv2d):
    def forward(self, x):
        return {"last_hidden_state": (x := super().forward(x)), "pooler_output": x.mean((2, 3), keepdim=True)}


def test_a_backbones_pooled_output_is_its_embedding(tmp_path):
    network, x = network_of(Backbone(3, 10, 1), torch.rand(2, 3, 4, 4)), RANDOM.random((9, 3, 4, 4))
    splits = prepare_whole(network, save(tmp_path / "a.npz", x=x))
    assert (splits.task.name, splits.task.output) == ("embedding", 1)
    assert [measure.name for measure in splits.task.other_outputs.each] == ["last_hidden_state"]


def logits(width):
    scores = RANDOM.normal(size=(64, width)) + 12 * np.eye(width)[RANDOM.integers(width, size=64)]
    return scores - scores.mean(1, keepdims=True)


ROWS = {
    "logits": (logits(10), "agreement"),
    "logits of a round width": (logits(16), "agreement"),
    "many logits": (logits(200), "agreement"),
    "three targets": (RANDOM.normal(size=(64, 3)), "output-agreement"),
    "three large targets": (RANDOM.normal(size=(64, 3)) * 20, "output-agreement"),
    "corners": (RANDOM.random((64, 4)), "output-agreement"),
    "features": (RANDOM.normal(size=(64, 32)).clip(0) * 9, "embedding"),
    "wide features": (RANDOM.normal(size=(64, 128)) * 9, "embedding"),
}


@pytest.mark.parametrize("case", ROWS)
def test_a_row_counts_as_class_scores_only_with_evidence(tmp_path, case):
    rows, task = ROWS[case]
    width = rows.shape[1]
    model = nn.Linear(width + 1, width, bias=False)
    model.weight.data = torch.eye(width, width + 1)
    network = network_of(model, torch.rand(2, width + 1))
    path = save(tmp_path / "a.npz", x=np.pad(rows, [(0, 0), (0, 1)]))
    assert prepare_whole(network, path).task.name == task
    assert prepare_whole(network, path, task="agreement").task.name == "agreement"


@pytest.mark.parametrize("shift", [0, 1])
def test_a_classifier_of_a_round_width_is_no_embedding_even_with_wrong_labels(tmp_path, shift):
    labels = np.arange(64) % 4
    network, x = network_of(nn.Hardtanh(-99, 99), torch.rand(2, 16)), 12 * np.eye(16)[labels]
    assert prepare_whole(network, save(tmp_path / "a.npz", x=x, y=labels + shift)).task.name == "classification"

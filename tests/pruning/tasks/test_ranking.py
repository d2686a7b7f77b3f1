"""Queries with candidates: the metrics against trec_eval, and the layouts that people save."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.data_options import DataOptions
from pruning.scoring import Rows, Scorer
from pruning.task_names import BUILT_IN_TASKS, check_task
from pruning.tasks.embedding import OldIndex
from pruning.tasks.intervals import compare
from pruning.tasks.prepared_data import open_splits, prepare_splits
from pruning.tasks.ranking import Ranking
from pruning.tasks.registry import TASKS

pytrec_eval = pytest.importorskip("pytrec_eval")

WORDS = [f"w{number}" for number in range(63)]
QUERIES = {f"w{n} w{n + 1}": f"w{n} w{n + 1} w{(n + 9) % 60}" for n in range(40)}
"""With the one text that answers each."""


def test_ndcg_and_mrr_equal_trec_evals_with_ties_and_the_interval_is_over_queries():
    random, items, judged, run = np.random.default_rng(0), [], {}, {}
    for query in range(60):
        count = random.integers(1, 25)
        scores, gains = random.integers(4, size=count).astype(float), random.choice(4, count, p=[0.8, 0.1, 0.05, 0.05])
        items += [(scores[at], [query, gains[at], at]) for at in random.permutation(count)]
        judged[str(query)], run[str(query)] = (
            {f"{at:02}": each for at, each in enumerate(own.tolist())} for own in (gains, scores)
        )
    theirs = pytrec_eval.RelevanceEvaluator(judged, {"ndcg_cut.10", "recip_rank"}).evaluate(run).values()
    ours = compare(Ranking(0, 1.0), items, items, 0)

    assert ours.rows == len(theirs) == 60
    assert ours.metric == pytest.approx(100 * np.mean([each["ndcg_cut_10"] for each in theirs]))
    assert ours.other_metrics["MRR"] == pytest.approx(100 * np.mean([each["recip_rank"] for each in theirs]))


class Bag(nn.Module):
    """It embeds a text as the count of each word, or scores a pair by the words that occur twice."""

    def __init__(self, is_embedder):
        super().__init__()
        self.is_embedder, self.table = is_embedder, nn.Embedding.from_pretrained(torch.eye(64))

    def forward(self, input_ids, attention_mask):
        counts = (self.table(input_ids) * attention_mask[..., None]).sum(1)
        return {"embedding": counts} if self.is_embedder else {"logits": (counts - 1).relu().sum(1, keepdim=True)}


def scored(data, folder, is_embedder=False, **options):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["[PAD]", *WORDS])}, "[PAD]"))
    tokenizer.pre_tokenizer, ids = pre_tokenizers.Whitespace(), torch.arange(10).view(2, 5)
    free = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    program = torch.export.export(Bag(is_embedder), (ids, torch.ones_like(ids)), dynamic_shapes=[free, free])
    torch.export.save(program, folder / "m.pt2", extra_files={"tokenizer.json": tokenizer.to_str()})
    network = read(folder / "m.pt2")
    prepare_splits(network, data, None, None, DataOptions(**options), 0, folder / "decoded")
    splits = open_splits(folder / "decoded")
    scorer = Scorer(network, splits.task, Rows.sample(splits.test, 10**6, 32, None, 0, True), "cpu", 0)
    return splits, scorer, network


def others(query):
    return [text for other, text in QUERIES.items() if set(query.split()).isdisjoint(text.split())][:4]


def as_lines(records):
    return lambda folder: (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))


def as_rows(folder):
    rows = [(q, text, int(text == answer)) for q, answer in QUERIES.items() for text in (*others(q), answer)]
    with (folder / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("query", "passage", "label"), *rows])


def as_beir(folder):
    (root := folder / "set" / "qrels").mkdir(parents=True)
    for name, texts in (("queries", QUERIES), ("corpus", QUERIES.values())):
        (root.parent / f"{name}.jsonl").write_text(
            "\n".join(json.dumps({"_id": f"{at}", "text": text}) for at, text in enumerate(texts))
        )
    (root / "test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(f"{at}\t{at}\t1\n" for at in range(40)))
    shutil.make_archive(folder / "data", "zip", root.parent)


LAYOUTS = {
    "lists": (
        as_lines([{"query": q, "candidates": [a, *others(q)], "labels": [1, 0, 0, 0, 0]} for q, a in QUERIES.items()]),
        5,
    ),
    "triples": (as_lines([{"query": q, "positive": [a], "negative": others(q)} for q, a in QUERIES.items()]), 5),
    "rows": (as_rows, 5),
    "answers alone": (as_lines([{"question": q, "context": a} for q, a in QUERIES.items()]), 21),
    "beir": (as_beir, 21),
}


@pytest.mark.parametrize("is_embedder", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_that_finds_every_answer_scores_100_on_whole_queries(layout, is_embedder, tmp_path):
    write, candidates = LAYOUTS[layout]
    write(tmp_path)
    must_ask = layout == "answers alone" or (layout == "rows" and is_embedder)
    splits, scorer, network = scored(
        next(tmp_path.glob("data.*")), tmp_path, is_embedder, task="ranking" if must_ask else None
    )
    rows = candidates + is_embedder

    assert splits.task.name == "ranking" and len(splits.train) + len(splits.validation) + len(splits.test) == 40 * rows
    assert scorer.dense_score.rows * rows == len(splits.test) and scorer.dense_score.dense_metric > 95
    # One that gives every candidate the same score must not be helped by where the answer stood in the file.
    assert scorer.score(lambda *inputs: [torch.ones_like(network(*inputs)[0])]).comparison.metric < 80


def test_without_labels_the_dense_order_is_the_truth(tmp_path):
    as_lines([{"query": q, "candidates": [a, q.split()[0], *others(q)[:1]]} for q, a in QUERIES.items()])(tmp_path)
    splits, scorer, network = scored(tmp_path / "data.jsonl", tmp_path, task="ranking")
    reversed_order = scorer.score(lambda *inputs: [-network(*inputs)[0]])

    assert splits.task.name == "ranking-agreement" and scorer.score(network).comparison.metric == pytest.approx(100)
    assert reversed_order.comparison.other_metrics == {"MRR": pytest.approx(100 / 3)}
    assert {(change.dense, change.pruned) for change in reversed_order.breakdown.changes()} == {("rank 1", "rank 3")}


def test_a_turned_embedding_keeps_its_own_neighbours_and_loses_the_old_index():
    random = np.random.default_rng(0)
    dense = random.normal(size=(300, 16))
    turned = dense @ np.linalg.qr(random.normal(size=(16, 16)))[0]
    items, dense_items = ([(row / np.linalg.norm(row), None) for row in side] for side in (turned, dense))
    found = compare(OldIndex(0), items, dense_items, 0)

    assert found.metric < 15 and found.other_metrics == {"neighbour recall": 100} and found.dense_metric == 100


def test_the_names_that_are_checked_without_torch_are_those_of_the_tasks():
    assert set(BUILT_IN_TASKS) == TASKS.keys() - {"custom"}
    with pytest.raises(InputError, match=r"Did you mean 'ranking'. The tasks are: agreement, .*mine"):
        check_task("rankng", ["mine"])

"""Trimming the tokenizers of BERT, RoBERTa, XLM-R and GPT-2, which are trained here on made-up words."""

import json
import random
import shutil
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer

from pruning.libraries import as_archive
from pruning.vocabulary.tokens import Vocabulary
from search.local import LocalJob
from search.spec import JobSpec
from search.steps.checking import check_result
from search.steps.context import StepContext

transformers = pytest.importorskip("transformers")

KINDS = ["bert", "roberta", "xlm-roberta", "gpt2"]
SYLLABLES = ["ka", "to", "mi", "ren", "sul", "da", "ve", "lo", "pra", "ni", "que", "z"]
FOREIGN = ["да", "ми", "люд", "ло", "naï", "ço", "你", "好"]


def sentences(count, seed, syllables=SYLLABLES):
    chance = random.Random(seed)
    words = ("".join(chance.choices(syllables, k=chance.randint(1, 4))) for _ in range(10**9))
    return [
        " ".join(next(words) for _ in range(chance.randint(2, 7))).capitalize() + chance.choice(".,?")
        for _ in range(count)
    ]


@cache
def tokenizer_of(kind):
    empty = {"bert": "BertTokenizer", "roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}
    trained = getattr(transformers, empty.get(kind, "GPT2Tokenizer"))().train_new_from_iterator(
        sentences(1500, 0) + sentences(500, 0, FOREIGN), 1500, show_progress=False
    )
    # GPT-2 has its one special token last, where trimming moves it.
    trained.add_special_tokens({"pad_token": "<|end|>"} if kind == "gpt2" else {})
    return trained


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_is_spelled_as_before_with_no_id_out_of_range(kind):
    dense = tokenizer_of(kind).backend_tokenizer
    vocabulary, chance, data = Vocabulary(dense.to_str()), random.Random(0), sentences(15, 1)
    order, least, in_alphabet = vocabulary.by_need({each for text in data for each in dense.encode(text).ids})
    letters = [*SYLLABLES, *FOREIGN, " ", " ", "\n", "##", "<s>", "[CLS]", "😀", "\u0301", "Ω", "\x00"]
    texts = ["".join(chance.choices(letters, k=chance.randint(0, 30))) for _ in range(200)]

    assert least < in_alphabet < len(order) == dense.get_vocab_size()
    for size in (least, (least + in_alphabet) // 2):
        trimmed = Tokenizer.from_str(vocabulary.trimmed(sorted(order[:size])))
        assert trimmed.get_vocab_size() == size
        assert [trimmed.encode(text).tokens for text in data] == [dense.encode(text).tokens for text in data]
        for text in texts:
            ids = trimmed.encode(text).ids
            assert max(ids, default=0) < size and trimmed.decode(ids, False) == dense.decode(
                dense.encode(text).ids, False
            )


def trimmed_job(kind, head, folder, **spec):
    torch.manual_seed(0)
    tokenizer = tokenizer_of(kind)
    ids = {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 70}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer) + 3, initializer_range=0.3, **sizes, **ids
    )
    config.intermediate_size = 16
    dense = head.from_config(config).eval()
    for part in (dense, tokenizer):
        part.save_pretrained(folder / "dense")
    for name, count in (("train", 20), ("val", 12), ("test", 12)):
        lines = sentences(count, name)
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines))
    base = {"goal": {"params": 0.6}, "budget": {"trials": 1}, "fine_tune": False, "data": {"task": "agreement"}}
    cuts = {"cuts": {"trim_vocabulary": True, "keep": ["*"], "depth": False}}
    spec = JobSpec.model_validate(base | cuts | spec)
    job = LocalJob(spec, as_archive(folder / "dense", folder / "dense.pt2"), folder, StepContext())
    job.prepare(*(folder / f"{name}.jsonl" for name in ("train", "val", "test"))).space.effort.steps = 3
    report = job.verify(job.search())
    assert (report.verdict, report.pretrained) == ("met", "stock"), report.warnings[-1]
    shutil.unpack_archive(job.best / "pretrained.zip", folder / "pretrained")
    return (
        job,
        report,
        dense,
        head.from_pretrained(folder / "pretrained"),
        transformers.AutoTokenizer.from_pretrained(folder / "pretrained"),
    )


@torch.no_grad()
@pytest.mark.parametrize("kind", KINDS)
def test_stock_transformers_gives_the_dense_outputs_for_kept_tokens_and_the_scored_ones_for_others(kind, tmp_path):
    job, report, dense, model, tokenizer = trimmed_job(kind, transformers.AutoModelForSequenceClassification, tmp_path)

    def logits(model, tokenizer, texts):
        return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits

    kept, unseen, opened = sentences(20, "train"), sentences(12, "test"), job.open()
    assert len(tokenizer) == report.vocabulary == model.config.vocab_size < 0.6 * len(tokenizer_of(kind))
    torch.testing.assert_close(logits(model, tokenizer, kept), logits(dense, tokenizer_of(kind), kept))
    shipped = opened.fed_as_dense(opened.runtime.load(job.best, opened.dense.signature), job.best)
    raw = logits(model, tokenizer, unseen)
    torch.testing.assert_close(shipped(*opened.splits.test.batch(list(range(12))).inputs)[0], raw)
    same = raw.argmax(1) == logits(dense, tokenizer_of(kind), unseen).argmax(1)
    assert report.pruned.metric == pytest.approx(100 * same.float().mean().item())
    assert not torch.allclose(raw, logits(dense, tokenizer_of(kind), unseen), atol=1e-3)


def test_a_language_model_loses_rows_of_its_tied_output_and_pays_for_each_piece_of_a_lost_token(tmp_path, monkeypatch):
    monkeypatch.setattr("pruning.tasks.language.LanguageModelling.check_dense", lambda *_: None)
    spec = {"data": {"task": "language-modelling"}, "fine_tune": True}
    job, report, _, model, tokenizer = trimmed_job("gpt2", transformers.AutoModelForCausalLM, tmp_path, **spec)
    losses = count = 0
    for text in sentences(12, "test"):
        ids, dense_ids = (torch.tensor([each(text).input_ids]) for each in (tokenizer, tokenizer_of("gpt2")))
        # The first dense token is given, with all of its pieces.
        given = len(tokenizer(tokenizer_of("gpt2").decode(dense_ids[0, :1])).input_ids)
        losses += torch.nn.functional.cross_entropy(
            model(ids).logits[0, given - 1 : -1], ids[0, given:], reduction="sum"
        ).item()
        count += dense_ids.shape[1] - 1
    checked = check_result(
        job.best, job.model, tmp_path / "test.jsonl", None, tmp_path / "scratch", tmp_path, StepContext()
    )

    assert model.lm_head.weight is model.transformer.wte.weight and len(model.lm_head.weight) == report.vocabulary
    assert model.config.pad_token_id == tokenizer.pad_token_id == report.vocabulary - 1
    assert report.pruned.metric == pytest.approx(torch.tensor(losses / count).exp().item(), rel=0.01)
    assert checked.pruned.metric == pytest.approx(report.pruned.metric)

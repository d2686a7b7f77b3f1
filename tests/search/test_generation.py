import zipfile

import numpy as np
import pytest
import torch

from pruning.archive.reader import read
from pruning.libraries import as_archive
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.timing.clock import Length
from search.local import LocalJob
from search.report import OnnxCheck, Report
from search.spec import JobSpec
from search.steps.context import StepContext
from service.cli.summaries import print_report
from service.reporting.html_report import render_report
from tests.pruning.libraries.tiny import saved, transformers

WORDS = ["<b>", *(f"w{number}" for number in range(11))]


def counter(folder):
    """A decoder that has learnt to say the words in turn."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(WORDS), **sizes))
    ids, optimiser = torch.arange(26)[None] % len(WORDS), torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(20):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    # Neither may reach the samples, which are greedy and of one length.
    model.generation_config.update(do_sample=True, temperature=100.0, eos_token_id=3)
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return saved(folder, model, transformers.PreTrainedTokenizerFast(tokenizer_object=backend))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    (folder / "text.txt").write_text(" ".join(WORDS * 200))
    spec = {"goal": {"params": 0.8}, "budget": {"trials": 1}, "fine_tune": False, "cuts": {"stock": True}}
    spec = JobSpec.model_validate(spec | {"data": {"max_length": 17}})
    job = LocalJob(spec, as_archive(counter(folder / "dense"), folder / "dense.pt2"), folder, StepContext())
    job.prepare(folder / "text.txt")
    return job


def test_a_width_that_is_tied_across_blocks_has_fine_steps_and_is_not_priced_as_a_residual_stream(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 1536, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=12, **sizes))
    ids = np.random.default_rng(0).integers(0, 12, (40, 8))
    np.savez(tmp_path / "ids.npz", input_ids=ids, attention_mask=np.ones_like(ids))
    spec = {"goal": {"params": 0.1}, "budget": {"trials": 1}, "fine_tune": False}
    spec = JobSpec.model_validate(spec | {"cuts": {"stock": True}, "data": {"task": "agreement"}})
    job = LocalJob(spec, as_archive(saved(tmp_path / "dense", model), tmp_path / "dense.pt2"), tmp_path, StepContext())
    dimensions = {entry.name: entry for entry in job.prepare(tmp_path / "ids.npz").space.choices if entry.is_width}
    assert not dimensions["intermediate_size"].is_shared
    assert dimensions["intermediate_size"].options[-3:] == [1504, 1520, 1536]
    # With nothing but the dense model to go by, a language model is scored on the tokens that it would write.
    report, (dense, pruned) = job.verify(job.search()), (read(path) for path in (job.model, job.best / "model.pt2"))
    test = job.open().splits.test.batch(np.arange(report.samples)).inputs
    same = dense(*test)[0].argmax(2) == pruned(*test)[0].argmax(2)
    assert (report.metric_name, report.dense.metric) == ("next-token agreement", 100)
    assert report.pruned.metric == pytest.approx(100 * same.double().mean().item())


def test_a_large_graph_is_traced_to_an_onnx_file_that_is_right_at_other_lengths(job, monkeypatch):
    monkeypatch.setattr("search.steps.extras._LARGE_GRAPH", 10)
    monkeypatch.setattr("search.steps.verifying.measure_generation", lambda *_: None)
    monkeypatch.setattr("pruning.onnx.export._by_export", lambda *_: pytest.fail("The slow exporter ran."))
    assert job.verify(job.search()).onnx.written
    network = read(job.best / "model.pt2")
    in_onnx = OnnxRuntime().load(job.best, network.signature)
    for shape in ((1, 5), (3, 23)):
        ids = torch.randint(len(WORDS), shape, generator=torch.Generator().manual_seed(0))
        inputs = ids, torch.ones_like(ids)
        torch.testing.assert_close(in_onnx(*inputs), network(*inputs), atol=1e-4, rtol=1e-4)


def test_a_language_model_is_timed_and_sampled_with_its_cache(job, monkeypatch, capsys):
    monkeypatch.setattr("search.steps.generation.LENGTH", Length(0.02, 3))
    # Exporting to ONNX would take most of this test's time.
    monkeypatch.setattr("search.steps.verifying.check_onnx", lambda *_: OnnxCheck(written=False))
    job.verify(job.search())
    report = Report.model_validate_json((job.best / "report.json").read_bytes())
    generation = report.generation
    assert generation and min(generation.tokens_per_second, generation.dense_tokens_per_second) > 0
    assert generation.speedup_interval[0] <= generation.speedup <= generation.speedup_interval[1]

    zipfile.ZipFile(job.best / "pretrained.zip").extractall(job.folder / "pretrained")
    pruned = transformers.AutoModelForCausalLM.from_pretrained(job.folder / "pretrained")
    assert len(generation.samples) == 3
    for sample in generation.samples:
        ids = [WORDS.index(word) for word in sample.prompt.split()]
        assert sample.dense.split() == [WORDS[(ids[-1] + step) % len(WORDS)] for step in range(1, 33)]
        for word in sample.pruned.split():
            ids.append(int(pruned(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
            assert word == WORDS[ids[-1]]
        assert len(ids) == 12 + 32

    page = render_report(report, job.preparation, [], "counter")
    assert f"{generation.tokens_per_second:.1f} tokens a second" in page
    assert "w10 &lt;b&gt; w0" in page and "w10 <b>" not in page
    print_report(report, job.best)
    assert "Tokens a second" in capsys.readouterr().out

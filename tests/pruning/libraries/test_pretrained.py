import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from typer.main import get_command

import prunery
from benchmarks import architectures
from prunery._destination import Destination
from prunery._resizing import Edits
from pruning.archive.reader import read
from pruning.archive.samples import sample_inputs
from pruning.cutter import open_cutter
from pruning.libraries import as_archive
from pruning.libraries.pretrained.checking import open_folder
from pruning.libraries.pretrained.loader import loader_settings, loader_source
from pruning.options import CutOptions
from pruning.origin.record import ORIGIN_FILE
from pruning.plan import Plan
from search.local import LocalJob
from search.spec import JobSpec
from search.steps.context import StepContext
from search.trials import trial_of
from service.cli import app
from service.reporting.layers import layer_widths
from tests.pruning.libraries.tiny import bert, saved, tokenizer, transformers

SIZES = {"hidden_size": 24, "num_attention_heads": 6, "intermediate_size": 80, "initializer_range": 0.2}
DOCS = Path(__file__).parents[3] / "docs" / "libraries.md"
RECIPES = {"A classifier": "classifier", "A language model": "decoder", "Sentence embeddings": "embedder"}
WINDOWS = ["full_attention", "sliding_attention", "full_attention"]


def decoder(folder):
    """Grouped queries, tied embeddings, a list with an item for each layer, and bfloat16."""
    config = transformers.Qwen3Config(
        **SIZES,
        **{"vocab_size": 9, "num_hidden_layers": 3, "num_key_value_heads": 3, "head_dim": 4, "layer_types": WINDOWS},
        **{"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 4},
    )
    model = transformers.Qwen3ForCausalLM(config).bfloat16()
    model.generation_config.max_new_tokens = 17
    saved(folder, model, tokenizer())


def classifier(folder):
    """Its norms come after the additions, so a block is more than its two branches."""
    sizes = {"dim": 16, "n_heads": 4, "hidden_dim": 48, "n_layers": 2, "initializer_range": 0.2}
    config = transformers.DistilBertConfig(
        vocab_size=9, max_position_embeddings=40, id2label={0: "no", 1: "yes"}, **sizes
    )
    saved(folder, transformers.DistilBertForSequenceClassification(config), tokenizer())


def images(folder):
    """transformers renames its tensors as it loads them."""
    config = transformers.ViTConfig(
        **SIZES, num_hidden_layers=2, image_size=16, patch_size=8, id2label={0: "a", 1: "b"}
    )
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    saved(folder, transformers.ViTForImageClassification(config), processor)


def embedder(folder):
    saved(folder, bert(transformers.BertModel, initializer_range=0.2), tokenizer())
    steps = {
        "1_Pooling": {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": True},
        "2_Dense": {"in_features": 8, "out_features": 12, "activation_function": "torch.nn.Tanh"},
        "3_Dense": {"in_features": 12, "out_features": 5, "activation_function": "torch.nn.Tanh"},
    }
    for name, config in steps.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        if "Dense" in name:
            layer = nn.ModuleDict({"linear": nn.Linear(config["in_features"], config["out_features"])})
            save_file(layer.state_dict(), folder / name / "model.safetensors")
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"}
        for at, path in enumerate(["", *steps])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("pretrained")


@pytest.fixture(scope="module")
def dense(work):
    torch.manual_seed(0)
    for build in (decoder, classifier, images, embedder):
        build(work / build.__name__)
    return {path.name: read(as_archive(path, path.with_suffix(".pt2"))) for path in list(work.iterdir())}


@pytest.fixture(scope="module")
def results(dense, work):
    return {
        (name, mode): architectures.cut_and_write(network, mode == "stock", work / f"{name}-{mode}", 0.4)
        for name, network in dense.items()
        for mode in ("free", "stock")
    }


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def recipe(heading):
    """The arguments of its command, and its Python."""
    command, code = re.search(
        rf"## {heading}\n.*?```sh\n(.*?)```.*?```python\n(.*?)```", DOCS.read_text(), re.S
    ).groups()
    return shlex.split(command)[2:], code


def test_every_folder_and_every_recipe_in_the_docs_works_without_prunery(results, work):
    pytest.importorskip("sentence_transformers")
    for heading, name in RECIPES.items():
        arguments, code = recipe(heading)
        flags = get_command(app).commands["run"].make_context("run", arguments).params
        folder = work / f"{name}-{'stock' if flags['stock'] else 'free'}"
        (folder / "usage.py").write_text(code.replace(f'"{flags["out"]}/', f'"{folder}/'))
    assert {key: row.get("loads_as", row) for key, row in results.items()} == {
        (name, mode): "stock" if mode == "stock" else "loader" for name, mode in results
    }
    assert all(row["params_kept"] < 0.97 for row in results.values())
    failures = architectures.reload_without_prunery([work / f"{name}-{mode}" for name, mode in results], work)
    assert failures == dict.fromkeys(failures) and len(failures) == 8


def test_a_stock_config_is_the_sources_own_but_for_the_cut(results, work):
    folder = work / "decoder-stock" / "pretrained"
    changed = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48, "num_hidden_layers": 2}
    assert config_in(folder) == config_in(work / "decoder") | changed | {"layer_types": ["full_attention"] * 2}
    assert json.loads((folder / "generation_config.json").read_text())["max_new_tokens"] == 17
    names = [
        load_file(path / "model.safetensors").keys() for path in (work / "images-stock/pretrained", work / "images")
    ]
    assert names[0] < names[1]


@pytest.mark.parametrize("mode", ["free", "stock"])
def test_weights_keep_their_type_and_tied_ones_are_stored_once(results, work, mode):
    weights = load_file(work / f"decoder-{mode}" / "pretrained" / "model.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16} and "lm_head.weight" not in weights
    plain = load_file(work / f"decoder-{mode}" / "weights.safetensors")
    assert sum(tensor.nbytes for tensor in plain.values()) < 1.01 * sum(tensor.nbytes for tensor in weights.values())


def test_stock_counts_costs_exactly_and_respects_the_options(dense):
    network = dense["decoder"]
    cutter = open_cutter(network, sample_inputs(network.signature), CutOptions(stock=True, criterion="l2"))
    cutter.rank_by_weights()
    widths = {entry.name: entry.width - 1 for entry in cutter.widths.dimensions}
    plan = Plan(choices={"narrow": widths, "drop": {"model.layers.2": 0}})
    assert len(widths) == 2 and cutter.costs.count("params", plan) == cutter.cut(plan).network.count_parameters()

    kept = open_cutter(network, sample_inputs(network.signature), CutOptions(stock=True, keep=["*.1.mlp.up_proj"]))
    assert [entry.name for entry in kept.widths.dimensions] == ["num_attention_heads+num_key_value_heads"]
    assert [block.name for block in kept.analysis.branches] == ["model.layers.2"]


def test_a_stock_job_delivers_the_folder_and_shows_every_layers_width(dense, work, tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{'a ' * n}bad,no\ngood {n},yes\n" for n in range(30)))
    spec = {"goal": {"params": 0.85}, "budget": {"trials": 1}, "cuts": {"stock": True, "depth": False}}
    job = LocalJob(
        JobSpec(**spec, data={"task": "agreement"}, fine_tune=False), work / "classifier.pt2", tmp_path, StepContext()
    )
    summary = job.prepare(tmp_path / "rows.csv").model
    report = job.verify(winner := job.search())
    assert report.goal_met and report.pretrained == "stock"

    with Destination(tmp_path / "out", overwrite=False).staged() as scratch:
        (job.best / "pretrained.zip").rename(scratch / "pretrained.zip")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out" / "pretrained")
    assert model.num_parameters() == report.pruned.params
    trial = trial_of(job.spec, job.preparation, [job.runs[winner]])
    shown = [row.kept for row in layer_widths(summary, [trial]) if row.name.endswith("lin1")]
    assert shown == [[model.config.hidden_dim]] * 2


def test_an_origin_cannot_choose_code_and_a_wrong_one_is_reported(dense, tmp_path):
    def forged(settings, **fields):
        origin = json.loads(dense["images"].extras[ORIGIN_FILE]) | fields
        origin["files"]["config.json"] = json.dumps(json.loads(origin["files"]["config.json"]) | settings)
        return dense["images"].with_extras({ORIGIN_FILE: json.dumps(origin)})

    architectures.cut_and_write(forged({"auto_map": {"AutoConfig": "theirs.Config"}}), False, tmp_path)
    assert config_in(tmp_path / "pretrained")["auto_map"] == {
        "AutoModelForImageClassification": "modeling_pruned.ViTForImageClassification"
    }
    for network, cause in (
        (forged({}, class_name="pipeline"), "own models"),
        (forged({"hidden_act": "tanh"}), "other"),
    ):
        refusal = architectures.cut_and_write(network, False, tmp_path / "wrong")["refused"]
        assert refusal.startswith("There is no pretrained/ folder:") and cause in refusal
    assert not list((tmp_path / "wrong").glob("pretrained*"))


def test_a_folder_with_a_loader_is_refused_as_a_model_with_the_way_out(results, work):
    with pytest.raises(prunery.InputError, match="already pruned"):
        as_archive(work / "classifier-free" / "pretrained", work / "again.pt2")


def test_a_model_that_only_shrinks_its_images_does_not_load_without_its_loader(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    dense = saved(tmp_path, model := transformers.ResNetForImageClassification(config).eval())
    edits = Edits(rescale={"scale": 0.5, "input": "pixel_values", "position": 0})
    (dense / "config.json").write_text(json.dumps(config_in(dense) | loader_settings(type(model), edits)))
    (dense / "modeling_pruned.py").write_text(loader_source(type(model)))
    with pytest.raises(ValueError, match="needs trust_remote_code"):
        transformers.AutoModelForImageClassification.from_pretrained(dense)
    pixels = torch.randn(1, 3, 32, 32)
    small = nn.functional.interpolate(pixels, scale_factor=0.5, mode="bilinear")
    torch.testing.assert_close(open_folder(dense, type(model))(pixels).logits, model(small).logits)


def test_stock_is_refused_where_it_cannot_apply(tmp_path):
    network = read(prunery.export(nn.Linear(2, 2), torch.randn(2, 2), tmp_path / "model.pt2"))
    with pytest.raises(prunery.InputError, match="came without one"):
        open_cutter(network, sample_inputs(network.signature), CutOptions(stock=True))
    with pytest.raises(ValueError, match="stock or rescale"):
        CutOptions(stock=True, rescale=True)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("MixtralForCausalLM", id="experts, and a size that only an attention function reads"),
        pytest.param("Phi3ForCausalLM", id="a size that is read from the shared config"),
        pytest.param("RwkvForCausalLM", id="a size that only the cache needs"),
    ],
)
def test_sizes_are_found_wherever_the_code_keeps_them(name, tmp_path):
    model = architectures.tiny_model(getattr(transformers, name))
    model.save_pretrained(tmp_path / "dense")
    network = read(as_archive(tmp_path / "dense", tmp_path / "dense.pt2"))
    inputs = dict(zip(network.signature.inputs, sample_inputs(network.signature), strict=True))
    torch.testing.assert_close(network(*inputs.values())[0], model(**inputs).logits, atol=1e-4, rtol=1e-4)

    written = architectures.cut_and_write(network, False, tmp_path / "out")
    assert written.get("loads_as", written) == "loader" and written["params_kept"] < 0.7
    changed = {path.rpartition(".")[2] for path in config_in(tmp_path / "out" / "pretrained")["pruning"]["attributes"]}
    assert not changed & {"layer_idx", "layer_id", "attention_hidden_size"}

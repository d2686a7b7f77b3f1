import json
import shutil
import zipfile

import pytest
import torch

from prunery._packing import pack_model
from prunery._progress import Display
from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.libraries import as_archive
from pruning.origin.record import ORIGIN_FILE, Origin, origin_of
from tests.pruning.libraries import tiny
from tests.pruning.libraries.tiny import transformers

TEXTS = ["A good film", "bad", "a bad bad film a film"]


@pytest.fixture
def folder(tmp_path):
    return tiny.saved(tmp_path / "tuned", tiny.bert(), tiny.tokenizer())


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tokens():
    return dict(tiny.tokenizer()(TEXTS, padding=True, return_tensors="pt"))


def test_a_sharded_bfloat16_folder_is_packed_without_its_clutter_and_loaded_in_float32(tmp_path):
    model = tiny.bert().bfloat16()
    folder = tiny.saved(tmp_path / "tuned", model, max_shard_size=1000)
    tiny.saved(folder, tiny.tokenizer())
    tiny.saved(folder / "checkpoint-500", model)
    for name in ("training_args.bin", "optimizer.pt", "train.json", "modelling.py"):
        (folder / name).write_text("private")
    edit(folder / "config.json", dtype="float16")

    packed = pack_model(folder, tmp_path, Display())
    names = zipfile.ZipFile(packed).namelist()
    assert sum(name.endswith(".safetensors") for name in names) > 1
    assert all(name.startswith(("config", "model-", "model.", "tokenizer")) for name in names)
    loaded = tiny.loaded(packed)
    assert (loaded.origin.library, loaded.origin.dtype) == ("transformers", "bfloat16")
    assert sorted(loaded.origin.files) == ["config.json", "tokenizer.json", "tokenizer_config.json"]
    torch.testing.assert_close(loaded.model.state_dict(), model.float().state_dict())


def test_missing_weights_stop_the_load_only_if_the_answer_depends_on_them(tmp_path):
    encoder = transformers.BertModel(tiny.bert().config, add_pooling_layer=False).eval()
    folder = tiny.saved(tmp_path / "encoder", encoder, tiny.tokenizer())
    torch.testing.assert_close(tiny.loaded(folder).model(**tokens())[0], encoder(**tokens())[0])

    edit(folder / "config.json", architectures=["BertForSequenceClassification"])
    with pytest.raises(InputError, match=r"no weights for .*classifier\.weight.* answers would be random"):
        tiny.loaded(folder)


def test_a_config_never_chooses_code_or_files(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "outside.txt").write_text("\n".join([*tiny.WORDS[:5], "secret"]))
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model", "AutoTokenizer": ["own.Tokenizer", None]}
    edit(folder / "config.json", auto_map=code, transformers_weights="other.safetensors")
    edit(folder / "tokenizer_config.json", auto_map=code, vocab=str(tmp_path / "outside.txt"))
    loaded = tiny.loaded(folder)
    assert "good" in loaded.tokenizer and "secret" not in loaded.tokenizer
    assert not any("own." in text or "outside" in text for text in loaded.origin.files.values())

    edit(folder / "config.json", architectures=["Own"])
    with pytest.raises(InputError, match="never runs"):
        tiny.loaded(folder)
    assert not (tmp_path / "ran").exists()


def pickle_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def index_a_pickle(folder):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    (folder / "other.bin").write_text("")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "other.bin"}}))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (pickle_weights, r"(?s)a pickle \(pytorch_model.bin\).*save_pretrained"),
        (index_a_pickle, "lacks the shard other.bin"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no PyTorch weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"), "could not be loaded"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "PEFT adapter"),
        (lambda folder: edit(folder / "config.json", intermediate_size=4), "has another shape"),
        (lambda folder: edit(folder / "config.json", backbone="local-dir:elsewhere"), "outside the model's folder"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(folder, tmp_path, spoil, words):
    spoil(folder)
    with pytest.raises(InputError, match=words):
        as_archive(folder, tmp_path / "model.pt2")


def test_pickles_and_a_trainers_output_are_refused_before_the_upload(folder, tmp_path):
    with pytest.raises(InputError, match="Did you mean its folder tuned"):
        pack_model(tmp_path, tmp_path, Display())
    pickle_weights(folder)
    with pytest.raises(InputError, match="a pickle"):
        pack_model(folder, tmp_path, Display())


def test_weights_that_a_folder_lacks_are_named_if_the_answer_does_not_need_them(tmp_path):
    model = tiny.bert(transformers.BertModel)
    model.pooler = None
    loaded = tiny.loaded(tiny.saved(tmp_path, model))
    assert loaded.tokenizer is None and "no weights for pooler.dense.bias" in loaded.origin.warnings[0]


def test_an_encoder_decoder_without_a_tokenizer_is_refused(tmp_path):
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    with pytest.raises(InputError, match="writes text, but has no tokenizer"):
        tiny.loaded(tiny.saved(tmp_path, transformers.T5ForConditionalGeneration(config)))


@pytest.mark.parametrize("path", ["../config.json", "/etc/config.json", "a/b/config.json", "modelling.py", ".a.json"])
def test_an_origin_holds_only_text_files_inside_its_folder(path):
    fields = Origin(library="transformers", class_name="BertModel").model_dump() | {"files": {path: "{}"}}
    with pytest.raises(InputError, match=r"origin\.json inside the model is not valid"):
        origin_of({ORIGIN_FILE: json.dumps(fields)})


def sentence_model(folder, pooling, *more):
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    steps = [modules.Transformer(str(folder), max_seq_length=20), modules.Pooling(8, pooling)]
    model = library.SentenceTransformer(modules=[*steps, *(make(modules) for make in more)], device="cpu")
    model.save(str(folder.with_name("sentences")), create_model_card=False)
    return model, folder.with_name("sentences")


def test_a_sentence_transformer_gives_the_embedding_that_it_defines(folder, tmp_path):
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    steps = (lambda m: m.Dense(48, 6), lambda m: m.Dropout(), lambda m: m.LayerNorm(6), lambda m: m.Normalize())
    model, saved = sentence_model(folder, modes, *steps)
    packed = shutil.make_archive(tmp_path / "upload", "gztar", tmp_path, saved.name)
    network = read(as_archive(packed, tmp_path / "model.pt2"))
    outputs = dict(zip(network.signature.outputs, network(*map(tokens().get, network.signature.inputs)), strict=True))
    torch.testing.assert_close(outputs["sentence_embedding"], model.encode(TEXTS, convert_to_tensor=True))
    assert json.loads(network.extras["preprocessing.json"])["max_length"] == 20

    origin = origin_of(network.extras)
    assert (origin.library, origin.class_name) == ("sentence-transformers", "BertModel")
    expected = {("", name) for name in model[0].auto_model.state_dict()}
    expected |= {(f"{at}_{type(model[at]).__name__}", name) for at in (2, 4) for name in model[at].state_dict()}
    assert {origin.locate(name) for name, _ in network.module.named_parameters()} == expected


def test_an_older_pooling_config_is_read_and_a_foreign_module_is_not_imported(folder):
    model, saved = sentence_model(folder, ("cls", "mean"))
    flags = {"word_embedding_dimension": 8, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (saved / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    got = tiny.loaded(saved).model(**tokens())["sentence_embedding"]
    torch.testing.assert_close(got, model.encode(TEXTS, convert_to_tensor=True))

    entries = json.loads((saved / "modules.json").read_text())
    (saved / "modules.json").write_text(json.dumps([*entries, {"path": "2_Own", "type": "own.Normalize"}]))
    with pytest.raises(InputError, match=r"cannot rebuild .*own\.Normalize"):
        tiny.loaded(saved)


def test_an_adapter_with_its_own_head_is_merged_before_the_upload(tmp_path):
    peft = pytest.importorskip("peft")
    base = tiny.saved(tmp_path / "base", tiny.bert(transformers.BertModel), tiny.tokenizer())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)).eval()
    loaded = tiny.loaded(pack_model(tiny.saved(tmp_path / "adapter", tuned), tmp_path, Display()))
    torch.testing.assert_close(loaded.model(**tokens()).logits, tuned(**tokens()).logits)
    assert "good" in loaded.tokenizer


def test_a_timm_folder_brings_its_weights_and_classes(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=2).eval()
    timm.models.save_for_hf(model, tmp_path, {"label_names": ["cat", "dog"]}, safe_serialization=True)
    loaded = tiny.loaded(tmp_path)
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict())
    assert (loaded.preprocessing.labels, loaded.origin.warnings) == (["cat", "dog"], [])

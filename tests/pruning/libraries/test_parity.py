"""Raw rows must give what they give in the model's own library, or else the job must stop."""

import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.libraries import as_archive, sentences
from pruning.libraries.parity import Probe, compare
from pruning.origin.blueprint import Blueprint
from pruning.origin.record import origin_of
from tests.pruning.data.networks import everything, prepare, prepare_whole
from tests.pruning.data.samples import pack, picture
from tests.pruning.libraries import tiny
from tests.pruning.libraries.test_folders import edit, sentence_model
from tests.pruning.libraries.tiny import transformers

TEXTS = ["A good film", "bad", "good " * 30 + "bad film " * 20, "a bad bad film a film"]


def exported(folder):
    return read(as_archive(folder, folder.with_suffix(".pt2")))


def batch_of(network, folder, **options):
    (path := folder / "texts.csv").write_text("\n".join(["text", *TEXTS]))
    return everything(prepare_whole(network, path, task="agreement", **options).test)


def tokenizer(**settings):
    """It pads with id 4."""
    words = {word: number for number, word in enumerate(tiny.WORDS)}
    return transformers.BertTokenizer(words, pad_token="[MASK]", model_max_length=36, **settings)


def llama(pad_id):
    config = transformers.LlamaConfig(vocab_size=9, pad_token_id=pad_id, initializer_range=0.5, **tiny.SMALL)
    return transformers.LlamaForSequenceClassification(config).eval()


def xlnet():
    config = transformers.XLNetConfig(
        vocab_size=9, d_model=8, n_layer=1, n_head=2, d_inner=8, pad_token_id=4, initializer_range=0.5
    )
    return transformers.XLNetForSequenceClassification(config).eval()


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        pytest.param(lambda: llama(None), {}, id="a pad id that only the tokenizer has"),
        pytest.param(xlnet, {"padding_side": "left"}, id="padded on the left"),
        pytest.param(lambda: tiny.bert(initializer_range=0.5), {"truncation_side": "left"}, id="cut on the left"),
    ],
)
def test_a_classifier_matches_transformers_row_for_row(tmp_path, build, settings):
    model, own = build(), tokenizer(**settings)
    network = exported(tiny.saved(tmp_path / "model", model, own))
    inputs = batch_of(network, tmp_path).inputs
    together = own(TEXTS, padding=True, truncation=True, return_tensors="pt")
    assert all(torch.equal(x, together[name]) for name, x in zip(network.signature.inputs, inputs, strict=True))
    alone = [model(**own(text, truncation=True, return_tensors="pt")).logits for text in TEXTS]
    assert_close(network(*inputs)[0], torch.cat(alone), atol=1e-4, rtol=1e-4)
    assert not origin_of(network.extras).warnings


@pytest.mark.parametrize(("stated", "used", "warned"), [(None, 4, False), (4, 4, False), (1, 1, True)])
def test_a_decoder_is_padded_with_the_id_by_which_it_finds_the_end(tmp_path, stated, used, warned):
    loaded = tiny.loaded(tiny.saved(tmp_path, llama(stated), tokenizer()))
    assert loaded.preprocessing.pad_id == used == json.loads(loaded.origin.files["config.json"])["pad_token_id"]
    assert bool(loaded.origin.warnings) == warned


def test_a_language_model_is_padded_on_the_right_and_brings_its_template(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2))
    own = tokenizer(padding_side="left", chat_template="{{ cls_token }}")
    carried = tiny.loaded(tiny.saved(tmp_path, model, own)).preprocessing
    assert (carried.padding_side, carried.chat_template) == ("right", "{{ cls_token }}")
    assert carried.special_tokens["cls_token"] == "[CLS]"


@pytest.mark.parametrize(("stated", "limit"), [(600, 600), (None, 512), (2000, 698)])
def test_texts_are_cut_where_the_tokenizer_cuts_them_or_the_positions_end(tmp_path, stated, limit):
    config = transformers.RobertaConfig(vocab_size=9, max_position_embeddings=700, pad_token_id=1, **tiny.SMALL)
    own = transformers.BertTokenizer(tiny.tokenizer().vocab, pad_token="[UNK]", model_max_length=stated)
    loaded = tiny.loaded(tiny.saved(tmp_path, transformers.RobertaModel(config), own))
    assert (loaded.preprocessing.max_length, loaded.origin.warnings) == (limit, [])


@pytest.fixture
def sentence_folder(tmp_path):
    cased = transformers.BertTokenizer(tiny.tokenizer().vocab, do_lower_case=False, model_max_length=12)
    encoder = tiny.saved(tmp_path / "encoder", tiny.bert(transformers.BertModel, initializer_range=0.5), cased)
    return sentence_model(encoder, ("mean", "weightedmean"), lambda m: m.Dense(16, 6), lambda m: m.Normalize())[1]


def test_a_sentence_transformer_is_fed_and_read_as_encode_does(sentence_folder, tmp_path):
    from sentence_transformers import SentenceTransformer

    from benchmarks.architectures import cut_and_write

    prompts = {"prompts": {"query": "good film ", "other": "bad "}, "default_prompt_name": "query"}
    edit(sentence_folder / "config_sentence_transformers.json", **prompts, truncate_dim=4)
    edit(sentence_folder / "sentence_bert_config.json", max_seq_length=30, do_lower_case=True)
    edit(sentence_folder / "1_Pooling" / "config.json", include_prompt=False)
    network = exported(sentence_folder)
    expected = SentenceTransformer(str(sentence_folder), device="cpu").encode(TEXTS, convert_to_tensor=True)
    inputs = batch_of(network, tmp_path).inputs
    assert expected.shape == (4, 4) and inputs[0].shape == (4, 30)
    assert_close(network(*inputs)[-1], expected)

    cut_and_write(network, True, tmp_path / "out")
    back = SentenceTransformer(str(tmp_path / "out/pretrained"), device="cpu")
    assert (back.prompts[back.default_prompt_name], back.max_seq_length) == ("good film ", 30)
    assert torch.equal(back.preprocess(TEXTS, prompt="good film ")["input_ids"], inputs[0])
    assert back.encode(TEXTS).shape == (4, 4) and back[0].auto_model.config.intermediate_size < 8


def test_a_setting_of_text_that_we_do_not_know_stops_a_job_on_text_but_not_on_token_ids(sentence_folder, tmp_path):
    edit(sentence_folder / "sentence_bert_config.json", processing_kwargs={"text": {"add_special_tokens": False}})
    network = exported(sentence_folder)
    with pytest.raises(InputError, match=r"(?s)differ in the tokens: input_ids has \d+ tokens in the library.*\.npz"):
        batch_of(network, tmp_path)
    np.savez(tmp_path / "ids.npz", **tiny.tokenizer()(TEXTS[:2] * 10, padding=True, return_tensors="np"))
    assert len(prepare_whole(network, tmp_path / "ids.npz").test) == 20


def test_outputs_that_differ_stop_the_model_from_loading(sentence_folder, monkeypatch):
    monkeypatch.setitem(sentences._POOLINGS, "mean", sentences._POOLINGS["max"])
    with pytest.raises(InputError, match="differ in the outputs: the output sentence_embedding differs by up to"):
        exported(sentence_folder)


def test_an_export_for_one_batch_size_is_compared_too(tmp_path):
    model, x = torch.nn.Linear(3, 2), torch.randn(1, 3)
    torch.export.save(torch.export.export(model, (torch.randn(2, 3),)), tmp_path / "model.pt2")
    network = read(tmp_path / "model.pt2")
    right, wrong = (Probe("tokens", [("a",)], {"input": x}, {"0": model(x).detach() + gap}) for gap in (0, 0.5))
    assert compare(network, [right]) is None
    assert "differs by up to 0.5," in compare(network, [wrong]).detail


def test_the_settings_of_a_sentence_transformer_choose_no_code(sentence_folder, tmp_path):
    settings = sentence_folder / "sentence_bert_config.json"
    edit(settings, model_kwargs={"variant": "other"})
    assert tiny.loaded(sentence_folder).probes
    edit(settings, modality_config={"text": {"method": "save_pretrained", "method_output_name": None}})
    with pytest.raises(InputError, match="another method"):
        tiny.loaded(sentence_folder)
    edit(sentence_folder / "2_Dense" / "config.json", activation_function="torch.hub.Tanh")
    with pytest.raises(InputError, match=r"cannot rebuild .*torch\.hub\.Tanh"):
        tiny.loaded(sentence_folder)


def test_a_setting_of_images_that_we_do_not_know_stops_a_job_unless_the_user_chooses(tmp_path):
    config = transformers.ViTConfig(image_size=64, patch_size=32, **tiny.SMALL)
    processor = transformers.ViTImageProcessor(size={"height": 40, "width": 40}, do_pad=True, pad_size=64)
    network = exported(tiny.saved(tmp_path / "model", transformers.ViTForImageClassification(config), processor))
    photo = picture(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8))
    images = pack({f"{split}/0/a.png": photo for split in ("train", "val", "test")}, tmp_path / "a.zip")
    with pytest.raises(InputError, match=r"differ in the pixels: pixel_values differs by [\d.]+% of the range"):
        prepare(network, images)
    assert everything(prepare(network, images, resize="pad").test).inputs[0].shape == (1, 3, 64, 64)
    pixels = processor(list(torch.randint(256, (20, 3, 50, 70), dtype=torch.uint8)), return_tensors="pt").pixel_values
    np.savez(tmp_path / "pixels.npz", x=pixels)
    assert_close(everything(prepare_whole(network, tmp_path / "pixels.npz").test).inputs[0], pixels)


def test_a_model_of_two_towers_is_refused_for_that_reason(tmp_path):
    text, vision = {"vocab_size": 9, **tiny.SMALL}, {"image_size": 8, "patch_size": 4, **tiny.SMALL}
    for name in ("CLIP", "Siglip"):
        config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision)
        with pytest.raises(InputError, match=r"(?s)needs text and images in one call.*one tower at a time"):
            tiny.loaded(tiny.saved(tmp_path / name, getattr(transformers, f"{name}Model")(config)))


def test_a_backbone_without_torchs_attention_kernel_loads_and_can_be_built_again(tmp_path):
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
    )
    widths = dict.fromkeys(("encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim"), 16)
    channels = {"encoder_in_channels": [8] * 3, "decoder_in_channels": [16] * 3}
    config = transformers.RTDetrConfig(backbone_config=backbone, decoder_layers=1, num_queries=5, **widths, **channels)
    model, processor = (
        transformers.RTDetrForObjectDetection(config),
        transformers.RTDetrImageProcessor(size={"height": 64, "width": 64}),
    )
    loaded = tiny.loaded(tiny.saved(tmp_path, model, processor))
    assert loaded.probes[0].outputs["pred_boxes"].shape == (1, 5, 4)
    assert Blueprint.of(loaded.origin).build().state_dict().keys() == model.state_dict().keys()


def test_all_that_a_tokenizer_saved_goes_back_to_the_library(tmp_path):
    from prunery._packing import pack_model
    from prunery._progress import Display

    own = tokenizer(chat_template={"default": "a", "tools": "b"})
    folder = tiny.saved(tmp_path / "model", tiny.bert(), own)
    others = {"spiece.model": b"\x00\xff", "normalizer.json": b"{}", "chat_template.json": b"{}"}
    for name, content in others.items():
        (folder / name).write_bytes(content)
    origin = tiny.loaded(pack_model(folder, tmp_path, Display())).origin
    origin_of({"origin.json": origin.model_dump_json()}).write_files(back := tmp_path / "back")
    assert transformers.AutoTokenizer.from_pretrained(back).chat_template == own.chat_template
    assert {name: (back / name).read_bytes() for name in others} == others

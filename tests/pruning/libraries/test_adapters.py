"""A merged adapter must give PEFT's own outputs."""

import json

import pytest
import torch
from torch.testing import assert_close

from prunery._packing import pack_model
from prunery._progress import Display
from prunery.errors import InputError
from tests.pruning.libraries import tiny
from tests.pruning.libraries.tiny import transformers

peft = pytest.importorskip("peft")
IDS = torch.tensor([[2, 5, 6, 8, 3], [2, 8, 7, 7, 3]])


def llama(folder, dtype=torch.float32):
    config = transformers.LlamaConfig(vocab_size=9, tie_word_embeddings=True, initializer_range=0.3, **tiny.SMALL)
    return tiny.saved(folder / "base", transformers.LlamaForCausalLM(config).to(dtype), tiny.tokenizer())


def trained(model, step=0.3, **settings):
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, **settings)).eval()
    for weight in filter(lambda weight: weight.requires_grad, tuned.parameters()):
        weight.data += step * torch.randn_like(weight)
    return tuned


def merged(folder, *parts):
    return tiny.loaded(pack_model(tiny.saved(folder / "adapter", *parts), folder, Display()))


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [7, 8]}, True),
    ],
)
def test_an_adapter_over_tied_embeddings(tmp_path, settings, stays_tied):
    tuned = trained(
        transformers.AutoModelForCausalLM.from_pretrained(llama(tmp_path)), task_type="CAUSAL_LM", **settings
    )
    model = merged(tmp_path, tuned).model
    assert_close(model(IDS).logits, tuned(IDS).logits, atol=1e-4, rtol=1e-4)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied


@pytest.mark.parametrize("head", ["CausalLM", "SequenceClassification"])
def test_an_adapter_with_added_tokens_and_its_own_pad_id(tmp_path, head):
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(llama(tmp_path), num_labels=3)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
    model.config.pad_token_id = tokenizer.pad_token_id
    tuned = trained(model, task_type="CAUSAL_LM" if head == "CausalLM" else "SEQ_CLS")
    loaded = merged(tmp_path, tuned, tokenizer)
    inputs = tokenizer(["a good film", "bad"], padding=True, return_token_type_ids=False, return_tensors="pt")
    assert_close(loaded.model(**inputs).logits, tuned(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert loaded.preprocessing.pad_id == 9


def test_an_adapter_for_images_with_a_saved_classifier(tmp_path):
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=7, **tiny.SMALL)
    base = tiny.saved(tmp_path / "base", transformers.ViTForImageClassification(config))
    model = transformers.ViTForImageClassification.from_pretrained(base, num_labels=3, ignore_mismatched_sizes=True)
    tuned, images = trained(model, target_modules="all-linear", modules_to_save=["classifier"]), torch.randn(2, 3, 8, 8)
    assert_close(merged(tmp_path, tuned).model(images).logits, tuned(images).logits, atol=1e-4, rtol=1e-4)


def test_a_base_in_half_precision_stays_so(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama(tmp_path, torch.float16))
    assert merged(tmp_path, trained(model, task_type="CAUSAL_LM")).origin.dtype == "float16"


def test_a_merge_that_changes_the_outputs_is_stopped(tmp_path, monkeypatch):
    tuned = trained(transformers.AutoModelForCausalLM.from_pretrained(llama(tmp_path)), task_type="CAUSAL_LM")
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(InputError, match="does not give PEFT's own outputs: they differ by up to"):
        merged(tmp_path, tuned)


def test_the_folders_beside_an_adapter_go_with_it(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    base = tiny.saved(tmp_path / "base", tiny.bert(transformers.BertModel), tiny.tokenizer())
    model = library.SentenceTransformer(str(base), device="cpu")
    model.append(library.sentence_transformer.modules.Dense(8, 4))
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, task_type="FEATURE_EXTRACTION"))
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    (tmp_path / "adapter/additional_chat_templates").mkdir()
    (tmp_path / "adapter/additional_chat_templates/tools.jinja").write_text("b")
    loaded = merged(tmp_path)
    got = loaded.model(**tiny.tokenizer()(["a good film"], return_tensors="pt"))["sentence_embedding"]
    assert_close(got, model.encode(["a good film"], convert_to_tensor=True))
    assert loaded.origin.files["additional_chat_templates/tools.jinja"] == "b"
    assert len(json.loads(loaded.origin.files["modules.json"])) == 3

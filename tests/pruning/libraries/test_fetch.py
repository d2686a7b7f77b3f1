import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from prunery.errors import InputError, ServerError
from pruning.archive.reader import read
from pruning.graph.network import Dynamic
from pruning.libraries import as_archive, fetch, is_hub_name
from tests.pruning.data.networks import everything, prepare, prepare_whole
from tests.pruning.data.samples import pack, picture
from tests.pruning.libraries import tiny

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")

PHOTO = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)


def batch_of(network, tmp_path, folder):
    members = {f"{split}/{folder}/a.png": picture(PHOTO) for split in ("train", "val", "test")}
    return everything(prepare(network, pack(members, tmp_path / "a.zip")).test)


def from_folder(tmp_path, *parts):
    return read(as_archive(tiny.saved(tmp_path / "repository", *parts), tmp_path / "model.pt2"))


def test_names_are_told_from_paths_without_torch():
    assert [is_hub_name(text) for text in ("timm:a", "hf:a/b", "model.py:make", "C:/timm", "hf")] == [1, 1, 0, 0, 0]
    subprocess.run(
        [sys.executable, "-c", "import sys, pruning.libraries; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("hf:/etc/models", "not the name"),
        ("hf:a/../b", "not the name"),
        ("hf:a/b@../c", "not the name"),
        ("timm:local-dir:/etc", "not the name"),
        ("timm:resnet18.a1_in1", "Did you mean timm:resnet18.a1_in1k"),
        ("torchvision:resnet_18", "Did you mean torchvision:resnet18"),
        ("torchvision:resnet18.V9", "IMAGENET1K_V1"),
        ("torchvision:ssd300_vgg16", "NMS outside"),
    ],
)
def test_a_bad_name_is_refused_before_any_download(tmp_path, name, words):
    with pytest.raises(InputError, match=words):
        fetch(name, tmp_path / "model.pt2")


def test_a_timm_model_brings_its_preprocessing_and_classes(tmp_path):
    try:
        fetch("timm:resnet18.a1_in1k", tmp_path / "model.pt2")
    except ServerError as error:
        pytest.skip(error.detail)
    network, model = read(tmp_path / "model.pt2"), timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    batch = batch_of(network, tmp_path, "n02102040")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(batch.inputs[0][0], transform(Image.fromarray(PHOTO)))
    assert batch.target.tolist() == [217]
    smaller = torch.randn(3, 3, 48, 80)
    torch.testing.assert_close(network(smaller)[0], model(smaller))


def test_a_torchvision_model_brings_its_preprocessing_and_classes(tmp_path, monkeypatch):
    weights, state = torchvision.models.SqueezeNet1_1_Weights.DEFAULT, torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: state)
    fetch("torchvision:squeezenet1_1", tmp_path / "model.pt2")
    network = read(tmp_path / "model.pt2")
    batch = batch_of(network, tmp_path, "English_springer")
    torch.testing.assert_close(batch.inputs[0][0], weights.transforms()(Image.fromarray(PHOTO)))
    assert batch.target.tolist() == [217]
    assert torch.equal(network.tensors["features.0.weight"], state["features.0.weight"])


def test_a_text_model_is_fed_as_its_own_tokenizer_would(tmp_path):
    tokenizer, model = tiny.tokenizer(), tiny.bert(id2label={0: "yes", 1: "no"})
    network = from_folder(tmp_path, model, tokenizer)
    pairs = [("A good film", "bad"), ("film " * 50, "a bad film")]
    (path := tmp_path / "pairs.csv").write_text(
        "premise,hypothesis,label\n{},{},no\n{},{},yes".format(*pairs[0], *pairs[1])
    )
    batch = everything(prepare_whole(network, path).test)
    expected = tokenizer(pairs, padding=True, truncation=True, max_length=40, return_tensors="pt")
    assert all(torch.equal(x, expected[name]) for name, x in zip(network.signature.inputs, batch.inputs, strict=True))
    assert (len(batch.inputs), batch.target.tolist()) == (3, [1, 0])
    torch.testing.assert_close(network(*batch.inputs)[0], model(**expected).logits)


def test_an_image_model_of_one_size_is_exported_at_that_size(tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label={0: "dog", 1: "cat"}, **tiny.SMALL)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    network = from_folder(tmp_path, transformers.ViTForImageClassification(config), processor)
    rows, *sizes = network.signature.inputs["pixel_values"].shape
    assert (type(rows), sizes) == (Dynamic, [3, 16, 16])
    batch = batch_of(network, tmp_path, "cat")
    expected = processor(Image.fromarray(PHOTO), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(batch.inputs[0], expected, atol=0.02, rtol=0)
    assert batch.target.tolist() == [1]

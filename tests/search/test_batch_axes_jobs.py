"""A whole job for a model whose inputs do not share their first axis."""

import numpy as np
import torch

import prunery
from tests.pruning.test_batch_axes import CALLS, Matching, onnx_outputs


def test_the_int8_file_of_two_towers_takes_any_number_of_images_and_texts(start, tmp_path):
    torch.manual_seed(0)
    model = Matching()
    with torch.no_grad():
        for layer in (model.see[0], model.read[1]):
            layer.weight[8:] = layer.bias[8:] = 0
    np.savez(tmp_path / "pairs.npz", image=torch.randn(300, 6), text=torch.randint(20, (300, 3)))
    dense = prunery.export(model, CALLS[Matching](1), tmp_path / "model.pt2")
    spec = {"goal": {"macs": 0.6}, "budget": {"trials": 1}, "precision": "int8", "fine_tune": False}
    job = start(dense, tmp_path / "pairs.npz", **spec)
    report = job.verify(job.search())
    assert job.preparation.task == "output-agreement"
    assert report.pruned.macs <= 0.6 * report.dense.macs
    for images, texts in ((1, 40), (9, 1)):
        inputs = torch.randn(images, 6), torch.randint(20, (texts, 3))
        got, expected = onnx_outputs(job.best / "model.onnx", inputs), model(*inputs)
        assert got.shape == expected.shape
        assert (got - expected).norm() < 0.1 * expected.norm()

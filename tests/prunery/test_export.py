import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import prunery
from tests.pruning.archive.models import Cnn, Text, text_call


def loaded(path):
    return torch.export.load(path).module()


def test_importing_the_client_does_not_import_torch():
    script = "import sys, prunery; prunery.Client; import service.cli; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def test_one_row_of_a_training_model_gives_an_eval_export_for_any_batch(tmp_path):
    model = Cnn().train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    path = prunery.export(nn.DataParallel(model), torch.randn(1, 3, 8, 8), tmp_path / "new" / "model.pt2")
    assert model.training
    assert_close(dict(model.state_dict()), before)
    assert loaded(path).state_dict().keys() == before.keys()
    for x in (torch.randn(1, 3, 8, 8), torch.randn(9, 3, 8, 8)):
        assert_close(loaded(path)(x), model.eval()(x))


def test_keyword_inputs_and_a_dynamic_length(tmp_path):
    model, (args, kwargs) = Text(), text_call()
    path = prunery.export(model, args, tmp_path / "model.pt2", kwargs=kwargs, dynamic={"ids": [1], "mask": [1]})
    args, kwargs = text_call(3, 17)
    assert_close(loaded(path)(*args, **kwargs), model(*args, **kwargs))


@pytest.mark.filterwarnings("error")
def test_a_cache_keyed_by_input_shape_does_not_pin_the_batch(tmp_path):
    class Anchors(nn.Linear):
        shape = None

        def forward(self, x):
            if self.shape != x.shape:
                self.grid, self.shape = torch.arange(x.shape[1]), x.shape
            return super().forward(x) + self.grid

    model, x = Anchors(4, 4), torch.randn(7, 4)
    assert_close(loaded(prunery.export(model, torch.randn(2, 4), tmp_path / "model.pt2"))(x), model(x))


def test_an_output_class_becomes_a_dict_and_a_masked_layer_is_copied(tmp_path):
    @dataclass
    class Output:
        logits: torch.Tensor

    class Masked(nn.Linear):
        def forward(self, x):
            return Output(super().forward(x))

    model, x = prune.l1_unstructured(Masked(4, 4), "weight", 0.5), torch.randn(3, 4)
    assert_close(loaded(prunery.export(model, x, tmp_path / "model.pt2"))(x), {"logits": model(x).logits})


def test_a_model_with_a_literal_batch_stays_fixed_with_a_warning(tmp_path):
    class Literal(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(1, 4))

    model, x = Literal(4, 2), torch.randn(1, 2, 2)
    with pytest.warns(UserWarning, match="fixed to the example's batch"):
        assert_close(loaded(prunery.export(model, x, tmp_path / "model.pt2"))(x), model(x))


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


@pytest.mark.parametrize(
    ("model", "options", "code"),
    [
        (Branching(), {}, "export_failed"),
        (Noisy(), {}, "export_differs"),
        (nn.Linear(5, 2), {}, "bad_example"),
        (nn.Linear(4, 2), {"dynamic": {"ids": [1]}}, "bad_example"),
        (nn.Linear(4, 2).state_dict(), {}, "not_a_module"),
    ],
)
def test_refusals_leave_no_file(model, options, code, tmp_path):
    with pytest.raises(prunery.InputError) as caught:
        prunery.export(model, torch.randn(2, 4), tmp_path / "model.pt2", **options)
    assert caught.value.code == code
    assert not list(tmp_path.iterdir())

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

from prunery.errors import InputError
from pruning.data.formats import describe
from pruning.tasks.prepared_data import open_splits
from tests.pruning.data.networks import everything, network_of, prepare, prepare_whole, save

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (40, 8, 6, 3), np.uint8)
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
X = ((PIXELS / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32).copy()
Y = np.arange(40) % 4


@pytest.fixture(scope="module")
def network():
    return network_of(nn.Sequential(nn.Flatten(), nn.Linear(144, 4)), torch.randn(2, 3, 8, 6))


def refusal(network, path, **options) -> InputError:
    with pytest.raises(InputError) as caught:
        prepare(network, path, **options)
    return caught.value


FORMS = {
    "clean": ({"x": X, "y": Y}, {}),
    "float64": ({"x": X.astype(np.float64), "y": Y.astype(np.float64)}, {}),
    "big-endian": ({"x": X.astype(">f4"), "y": Y.astype(">i4")}, {}),
    "fortran order": ({"x": np.asfortranarray(X), "y": Y}, {}),
    "NHWC": ({"x": X.transpose(0, 2, 3, 1), "y": Y}, {}),
    "uint8 NHWC": ({"x": PIXELS, "y": Y.astype(np.uint8)}, {"mean": MEAN, "std": STD}),
    "uint8 NCHW": ({"x": PIXELS.transpose(0, 3, 1, 2), "y": Y}, {"mean": MEAN, "std": STD}),
    "floats to normalise": ({"x": PIXELS / 255, "y": Y}, {"mean": MEAN, "std": STD}),
    "label column": ({"x": X, "y": Y[:, None]}, {}),
    "one-hot": ({"x": X, "y": np.eye(4)[Y]}, {}),
    "label strings": ({"x": X, "y": np.array(list("dcba"))[Y]}, {"label_map": {"d": 0, "c": 1, "b": 2, "a": 3}}),
    "labels from 1": ({"x": X, "y": Y + 1}, {"label_map": {"1": 0, "2": 1, "3": 2, "4": 3}}),
    "capital keys": ({"X": X, "Y": Y}, {}),
    "other keys": ({"images": X, "labels": Y}, {}),
    "unnamed": ({"arr_0": X, "arr_1": Y}, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_batch(network, tmp_path, form):
    arrays, options = FORMS[form]
    splits = prepare_whole(network, save(tmp_path / "data.npz", **arrays), **options)
    batch = everything(splits.train)
    torch.testing.assert_close(batch.inputs[0], torch.from_numpy(X))
    assert batch.inputs[0].is_contiguous()
    assert batch.target.tolist() == Y.tolist()
    assert (splits.task.name, splits.train.image_inputs) == ("classification", (0,))


@pytest.mark.parametrize("kind", ["safetensors", "compressed", "misnamed", "npy folder", "zipped npz"])
def test_every_container_gives_the_same_batch(network, tmp_path, kind):
    folder = tmp_path / "data"
    folder.mkdir()
    if kind == "safetensors":
        safetensors.numpy.save_file({"x": X, "y": Y}, path := folder / "data.SAFETENSORS")
    elif kind == "npy folder":
        np.save(folder / "x.npy", X)
        np.save(folder / "y.npy", Y)
        path = folder
    else:
        np.savez_compressed(path := folder / "data.npz", x=X, y=Y)
        if kind == "misnamed":
            path = path.rename(folder / "upload")
        if kind == "zipped npz":
            path = Path(shutil.make_archive(str(folder), "zip", folder))
    batch = everything(prepare_whole(network, path).train)
    assert torch.equal(batch.inputs[0], torch.from_numpy(X))
    assert batch.target.tolist() == Y.tolist()
    assert describe(path)["rows"] == 40


def test_keys_name_the_splits(network, tmp_path):
    path = save(tmp_path / "keras.npz", x_train=X[:30], y_train=Y[:30], x_test=X[30:], y_test=Y[30:])
    assert describe(path)["splits"] == {"train": 30, "test": 10}
    assert torch.equal(everything(prepare(network, path).test).inputs[0], torch.from_numpy(X[30:]))


def test_several_inputs_go_by_name_and_ids_are_checked(tmp_path):
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 3)

        def forward(self, input_ids, attention_mask):
            return (self.table(input_ids) * attention_mask[..., None]).sum(1)

    network = network_of(Text(), torch.ones(2, 5).long(), torch.ones(2, 5).long())
    ids, mask = RANDOM.integers(0, 10, (9, 5)), np.tril(np.ones((9, 5), bool))
    batch = everything(prepare_whole(network, save(tmp_path / "a.npz", attention_mask=mask, input_ids=ids)).train)
    assert [x.dtype for x in batch.inputs] == [torch.int64] * 2
    assert (batch.inputs[0].tolist(), batch.mask.tolist()) == (ids.tolist(), mask.tolist())
    assert "'attention_mask'" in refusal(network, save(tmp_path / "b.npz", x=ids)).detail
    assert "token id 10" in refusal(network, save(tmp_path / "c.npz", x=ids + 1, attention_mask=mask)).detail


def test_grey_images_gain_a_channel(tmp_path):
    network = network_of(nn.Sequential(nn.Flatten(), nn.Linear(48, 4)), torch.randn(2, 1, 8, 6))
    splits = prepare_whole(network, save(tmp_path / "grey.npz", x=PIXELS[..., 0]))
    torch.testing.assert_close(everything(splits.train).inputs[0][:, 0], torch.from_numpy(PIXELS[..., 0]) / 255)
    assert any("not normalised" in warning for warning in splits.warnings)


def test_uint8_images_are_resized_when_a_size_is_set(network, tmp_path):
    path = save(tmp_path / "large.npz", x=np.full((5, 16, 12, 3), 51, np.uint8))
    pixels = everything(prepare_whole(network, path, size=[8, 6]).train).inputs[0]
    torch.testing.assert_close(pixels, torch.full((5, 3, 8, 6), 0.2))


def with_value(array, value):
    changed = array.astype(np.float64)
    changed[7] = value
    return changed


FAULTS = {
    "image size": ({"x": X[:, :, :4, :4], "y": Y}, "data_shape", "are 4x4, but the model was exported for 8x6"),
    "flat rows": ({"x": X.reshape(40, -1), "y": Y}, "data_shape", "is 144, but the model was exported for 3x8x6"),
    "NaN": ({"x": with_value(X, np.nan), "y": Y}, "data_not_finite", "NaN, first in row 7"),
    "too large for float32": ({"x": with_value(X, 1e300), "y": Y}, "data_not_finite", "infinite"),
    "NaN label": ({"x": X, "y": with_value(Y, np.nan)}, "data_not_finite", "y in data.npz"),
    "label too high": ({"x": X, "y": with_value(Y, 12)}, "label_range", "such as 12: the model has 4 classes"),
    "negative label": ({"x": X, "y": Y - 1}, "label_range", "such as -1"),
    "labels from 1": ({"x": X, "y": Y + 1}, "label_range", "count from 1"),
    "fractional label": ({"x": X, "y": with_value(Y, 0.5)}, "label_range", "0.5"),
    "labels of no task": ({"x": X, "y": np.ones((40, 7))}, "task_mismatch", "shape [7]"),
    "unequal rows": ({"x": X, "y": Y[:30]}, "data_shape", "x has 40 and y has 30"),
    "no x": ({"pictures": X, "y": Y}, "data_fields", "'pictures'"),
    "no rows": ({"x": X[:0]}, "data_empty", "no samples"),
    "two rows": ({"x": X[:2]}, "data_too_small", "too few"),
    "objects": ({"x": np.array([[1], [1, 2]], object)}, "data_pickle", "pickle"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(network, tmp_path, fault):
    arrays, code, words = FAULTS[fault]
    error = refusal(network, save(tmp_path / "data.npz", **arrays))
    assert error.code == code
    assert words in str(error)


def test_images_too_small_for_a_dynamic_model_name_a_size_that_works(tmp_path):
    network = network_of(nn.Conv2d(3, 2, 7), torch.randn(2, 3, 16, 16), dynamic=(0, 2, 3))
    error = refusal(network, save(tmp_path / "small.npz", x=X[:, :, :4, :4]))
    assert error.code == "data_shape"
    assert "4x4" in error.detail
    assert "16" in str(error) or "or more" in str(error)


def test_other_files_are_refused_by_kind(network, tmp_path):
    torch.save({"x": torch.ones(3)}, tmp_path / "torch.bin")
    (tmp_path / "plain.bin").write_bytes(pickle.dumps([1]))
    (tmp_path / "cut.npz").write_bytes(save(tmp_path / "whole.npz", x=X).read_bytes()[:5000])
    (tmp_path / "empty.npz").touch()
    codes = [
        refusal(network, tmp_path / name).code for name in ("torch.bin", "plain.bin", "cut.npz", "empty.npz", "no")
    ]
    assert codes == ["data_pickle", "data_pickle", "data_unreadable", "data_empty", "data_missing"]


class TestSplits:
    @staticmethod
    def numbered(path, rows, start=0, labelled=True):
        x = np.zeros((rows, 3, 8, 6), np.float32)
        x[:, 0, 0, 0] = np.arange(start, start + rows)
        return save(path, x=x, **({"y": np.arange(rows) * 4 // rows} if labelled else {}))

    @staticmethod
    def numbers(dataset):
        return everything(dataset).inputs[0][:, 0, 0, 0].long().tolist()

    def test_missing_splits_are_disjoint_balanced_repeatable_and_announced(self, network, tmp_path):
        path = self.numbered(tmp_path / "data.npz", 2400)
        splits, again = prepare(network, path), prepare(network, path)
        train, validation, test = map(self.numbers, (splits.train, splits.validation, splits.test))
        assert sorted(train + validation + test) == list(range(2400))
        assert everything(splits.test).target.bincount().tolist() == [60] * 4
        assert (len(validation), self.numbers(again.test)) == (240, test)
        assert not splits.validation_given
        assert [warning.split(" data")[0] for warning in splits.warnings] == ["No test", "No validation"]

    def test_a_missing_test_comes_from_the_validation_data(self, network, tmp_path):
        splits = prepare(network, self.numbered(tmp_path / "a.npz", 50), self.numbered(tmp_path / "b.npz", 90, 100))
        assert sorted(self.numbers(splits.validation) + self.numbers(splits.test)) == list(range(100, 190))
        assert (len(splits.train), len(splits.test), splits.validation_given) == (50, 30, True)

    def test_given_test_data_is_never_searched_on(self, network, tmp_path):
        data = self.numbered(tmp_path / "a.npz", 50, labelled=False)
        with pytest.raises(InputError, match=r"labels of 'b\.npz' are unused"):
            prepare(network, data, test=(test := self.numbered(tmp_path / "b.npz", 90, 100)))
        splits = prepare(network, data, test=test, task="agreement")
        assert self.numbers(splits.test) == list(range(100, 190))
        assert max(self.numbers(splits.validation)) < 50
        assert splits.task.name == "agreement"

    @pytest.mark.parametrize("labels", [np.arange(len(X)) % 2, np.arange(len(X)) % 2 + 70, np.arange(len(X)) / 7])
    def test_labels_under_another_name_stop_the_job(self, network, tmp_path, labels):
        with pytest.raises(InputError, match=r"seems to have labels in 'cls'\."):
            prepare(network, save(tmp_path / "a.npz", x=X, cls=labels, id=np.arange(len(X))))

    def test_only_validation_data_needs_labels(self, network, tmp_path):
        data = self.numbered(tmp_path / "a.npz", 50, labelled=False)
        splits = prepare(network, data, self.numbered(tmp_path / "b.npz", 20, 100))
        assert (splits.task.name, everything(splits.train).target) == ("classification", None)

    def test_a_copy_of_the_training_data_as_test_data_is_warned_of(self, network, tmp_path):
        data = self.numbered(tmp_path / "a.npz", 50)
        splits = prepare(network, data, test=Path(shutil.copy(data, tmp_path / "b.npz")))
        assert any("serves as train and test" in warning for warning in splits.warnings)

    def test_a_moved_folder_opens_without_the_original_files(self, network, tmp_path):
        data = self.numbered(tmp_path / "a.npz", 50)
        expected = self.numbers(prepare(network, data).test)
        data.unlink()
        (folder,) = tmp_path.iterdir()
        assert self.numbers(open_splits(folder.rename(tmp_path / "moved")).test) == expected

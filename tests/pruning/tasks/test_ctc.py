import jiwer
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from prunery.errors import InputError
from pruning.tasks.ctc import edit_distance
from tests.pruning.data.networks import dense_metric, everything, network_of, prepare_whole, save

CLASSES, LETTERS = 6, 4


class Frames(nn.Module):
    def __init__(self, classes_first):
        super().__init__()
        self.classes_first = classes_first

    def forward(self, x):
        return (5 * x).transpose(1, 2) if self.classes_first else 5 * x


@pytest.fixture(scope="module")
def networks():
    return {first: network_of(Frames(first), torch.rand(2, 3 * LETTERS, CLASSES)) for first in (False, True)}


def spoken(blank=0, padding=-1):
    """Words of 2 to 4 letters. Each letter lasts two frames, and a blank follows it."""
    random = np.random.default_rng(0)
    words = random.choice([letter for letter in range(CLASSES) if letter != blank], (40, LETTERS))
    real = np.arange(LETTERS) < np.resize([2, 3, 4, 3], (40, 1))
    heard = np.where(real, words, blank)
    frames = np.stack([heard, heard, np.full_like(heard, blank)], 2).reshape(40, -1)
    return np.eye(CLASSES, dtype=np.float32)[frames], np.where(real, words, padding)


@pytest.mark.parametrize(
    ("blank", "padding", "classes_first"),
    [(0, -1, False), (0, 0, False), (5, -100, False), (5, 99, False), (0, 0, True)],
)
def test_the_error_rate_counts_letters(networks, tmp_path, blank, padding, classes_first):
    x, y = spoken(blank, padding)
    x[:6, :2] = np.eye(CLASSES)[blank]  # Six of the 120 letters go unheard.
    splits = prepare_whole(networks[classes_first], save(tmp_path / "data.npz", x=x, y=y))
    assert (splits.task.name, dense_metric(networks[classes_first], splits)) == ("ctc", 5.0)


def test_the_label_loss_is_torchs(networks, tmp_path):
    x, y = spoken(blank=5)
    splits = prepare_whole(networks[False], save(tmp_path / "data.npz", x=x, y=y))
    scores, lengths = torch.from_numpy(x), torch.from_numpy((y >= 0).sum(1))
    frames = torch.full([40], 12)
    expected = F.ctc_loss(scores.log_softmax(2).transpose(0, 1), torch.from_numpy(y[y >= 0]), frames, lengths, blank=5)
    torch.testing.assert_close(splits.task.label_loss([scores], everything(splits.train)), expected)


def test_labels_that_the_model_does_not_read_are_not_taken_for_ctc(networks, tmp_path):
    x, y = spoken()
    path = save(tmp_path / "data.npz", x=x, y=y[::-1])
    with pytest.raises(InputError, match="If they are CTC labels, the model does not read them"):
        prepare_whole(networks[False], path)
    splits = prepare_whole(networks[False], path, task="ctc")
    batch = everything(splits.test)
    with pytest.raises(InputError, match="as on the labels of other rows"):
        splits.task.check_dense(splits.task.collect(networks[False](*batch.inputs), batch))


def test_a_label_for_each_frame_is_not_ctc(networks, tmp_path):
    x, _ = spoken()
    assert prepare_whole(networks[False], save(tmp_path / "data.npz", x=x, y=x.argmax(2))).task.name == "segmentation"


def test_the_edit_distance_is_jiwers():
    random = np.random.default_rng(0)
    for _ in range(100):
        first, second = (random.integers(3, size=random.integers(least, 9)).tolist() for least in (1, 0))
        found = jiwer.process_words(*(" ".join(map(str, each)) for each in (first, second)))
        errors = found.substitutions + found.deletions + found.insertions
        assert edit_distance(first, second) == edit_distance(second, first) == errors

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import torch
from torch import nn

import prunery
from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.data.formats import describe
from pruning.data_options import DataOptions
from pruning.tasks.prepared_data import open_splits, prepare_splits
from tests.pruning.data.networks import carrying, prepare

PITCHES = {"low": 200, "high": 900}


def tone(pitch, rate, seconds):
    return 0.5 * np.sin(np.arange(round(rate * seconds)) * 2 * np.pi * pitch / rate)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Takes a tenth of a second at 8,000 Hz."""
    extras = {"preprocessing.json": json.dumps({"sampling_rate": 8000, "labels": list(PITCHES)})}
    model, path = nn.Sequential(nn.Flatten(), nn.Linear(800, 2)), tmp_path_factory.mktemp("audio") / "model.pt2"
    return read(prunery.export(model, torch.zeros(2, 1, 800), path, extras=extras))


@pytest.mark.parametrize("layout", ["folders", "samples"])
def test_clips_are_brought_to_the_models_rate_and_length(network, tmp_path, layout):
    clips = [(name, rate, tone(PITCHES[name], rate, 0.05)) for name in PITCHES for rate in (8000, 22050, 48000) * 2]
    (data := tmp_path / "data").mkdir()
    if layout == "folders":
        for at, (name, rate, samples) in enumerate(clips):
            (data / name).mkdir(exist_ok=True)
            soundfile.write(data / name / f"{at}.{'flac' if at % 2 else 'wav'}", samples, rate, "PCM_24")
    else:
        rows = [{"audio": {"array": samples, "sampling_rate": rate}, "label": name} for name, rate, samples in clips]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data / "clips.parquet")
    assert describe(data)["rows"] == len(clips)
    prepare_splits(network, data, None, None, DataOptions(), 0, tmp_path / "out")
    train = open_splits(tmp_path / "out").train
    batch = train.batch(np.arange(len(train)))
    assert set(batch.target.tolist()) == {0, 1}
    for (samples,), label in zip(batch.inputs[0].numpy(), batch.target.tolist(), strict=True):
        assert np.abs(samples[:400] - tone(list(PITCHES.values())[label], 8000, 0.05))[20:-20].max() < 0.01
        assert len(samples) == 800 and not samples[401:].any()


def test_a_clip_without_samples_is_named(network, tmp_path):
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    with pytest.raises(InputError, match=r"empty\.wav holds no samples"):
        prepare_splits(network, tmp_path / "empty.wav", None, None, DataOptions(), 0, tmp_path / "out")


@pytest.fixture
def clips(tmp_path):
    def save(*rates):
        (data := tmp_path / "data").mkdir()
        for at, rate in enumerate(rates * 10):
            soundfile.write(data / f"{at}.wav", tone(200 + at, rate, 0.05), rate)
        return data

    return save


def test_without_a_stated_rate_the_clips_must_share_one(network, clips):
    with pytest.raises(InputError, match=r"8,000 to 16,000 Hz\.\n.*sampling_rate"):
        prepare(carrying(network), clips(8000, 16000))


def test_transcripts_that_cannot_be_scored_stop_the_job(network, clips):
    data, network = clips(8000), carrying(network)
    (data / "transcripts.txt").write_text("".join(f"{at} this is clip {at}\n" for at in range(10)))
    with pytest.raises(InputError, match="has transcripts in 'transcript'"):
        prepare(network, data)
    assert json.loads(prepare(network, data, task="agreement").extras["preprocessing.json"])["sampling_rate"] == 8000

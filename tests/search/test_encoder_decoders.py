import csv
import io
import json
import string
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
import torch

from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.data_options import DataOptions
from pruning.libraries import as_archive
from pruning.scoring import Rows, Scorer
from pruning.tasks.prepared_data import open_splits, prepare_splits
from pruning.timing.clock import Length
from search.local import LocalJob
from search.spec import JobSpec
from search.steps.context import StepContext
from tests.pruning.libraries.tiny import saved, transformers

sacrebleu, jiwer = pytest.importorskip("sacrebleu"), pytest.importorskip("jiwer")

WORDS = ["<pad>", "</s>", "<unk>", "say:", "red", "green", "blue", "rot", "grün", "blau"]
LONGEST, RATE = 12, 16000


def translator(folder):
    """Random, with weights so large that it writes something else for each source."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 64, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    return saved(folder, transformers.T5ForConditionalGeneration(config), tokenizer)


def listener(folder):
    """A Whisper that hears one second, and chooses between two languages."""
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    vocabulary = {token: at for at, token in enumerate([*string.ascii_lowercase, "Ġ", *special])}
    end, start, english, german, transcribe, plain = map(vocabulary.get, special)
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special[1:])
    ids = {"decoder_start_token_id": start, "eos_token_id": end, "bos_token_id": end, "pad_token_id": end}
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()},
        **{"vocab_size": len(vocabulary), "d_model": 16, "num_mel_bins": 8, "init_std": 1.0, **ids},
        **{"max_source_positions": 50, "max_target_positions": LONGEST, "begin_suppress_tokens": None},
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    saved(folder, transformers.WhisperForConditionalGeneration(config), tokenizer, extractor)
    generation = {
        "forced_decoder_ids": [[1, None], [2, transcribe]],
        "lang_to_id": {"<|en|>": english, "<|de|>": german},
        "no_timestamps_token_id": plain,
        "suppress_tokens": [0, 1, start, english, german, transcribe, plain],
        "begin_suppress_tokens": [end],
    }
    (folder / "generation_config.json").write_text(json.dumps(ids | generation))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    work = tmp_path_factory.mktemp("encoder-decoders")
    torch.manual_seed(0)
    for build in (translator, listener):
        as_archive(build(work / build.__name__), work / f"{build.__name__}.pt2")
    return work


def pairs(count):
    rows = (np.random.default_rng(seed).integers(3, size=3 + seed % 5) for seed in range(count))
    return list({tuple(" ".join(WORDS[first + at] for at in row) for first in (4, 7)): None for row in rows})


def table(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def tone(number, rate=RATE, seconds=0.5):
    return (0.4 * np.sin(np.arange(int(rate * seconds)) * 2 * np.pi * (200 + 230 * number) / rate)).astype(np.float32)


def prepared(network, data, folder, test=None, **options):
    prepare_splits(network, data, None, test, DataOptions(**options), 0, folder)
    return open_splits(folder)


def whole(data):
    return data.batch(np.arange(len(data)))


def translated(folder, sources):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    inputs = tokenizer([f"say: {source}" for source in sources], padding=True, return_tensors="pt")
    return tokenizer.batch_decode(model.generate(**inputs, max_length=LONGEST), skip_special_tokens=True)


def test_a_translator_is_distilled_and_scored_as_its_library_generates(models, tmp_path, monkeypatch):
    monkeypatch.setattr("search.steps.generation.LENGTH", Length(0.02, 3))
    # A random model passes the check against chance only with references that are near what it writes.
    sources = [source for source, _ in pairs(60)]
    rows = [
        (source, f"{text} rot")
        for source, text in zip(sources, translated(models / "translator", sources), strict=True)
    ]
    data, test = (
        table(tmp_path / name, ["en", "de"], part) for name, part in (("a.csv", rows[12:]), ("b.csv", rows[:12]))
    )
    spec = {"goal": {"params": 0.8}, "budget": {"trials": 1}, "data": {"prefix": "say:", "max_length": LONGEST}}
    job = LocalJob(JobSpec.model_validate(spec), models / "translator.pt2", tmp_path, StepContext())
    job.prepare(data, test=test).space.effort.steps = 6
    report = job.verify(job.search())
    assert report.metric_name == "chrF" and job.runs[-1].outcome.curve
    assert report.pruned.params <= 0.8 * report.dense.params and report.onnx.written
    assert [sample.prompt.split()[0] for sample in report.generation.samples] == ["say:"] * 3

    zipfile.ZipFile(job.best / "pretrained.zip").extractall(tmp_path / "pretrained")
    for folder, figures in ((models / "translator", report.dense), (tmp_path / "pretrained", report.pruned)):
        texts = translated(folder, sources[:12])
        assert len(set(texts)) > 1 and figures.metric > 0
        assert figures.metric == pytest.approx(sacrebleu.corpus_chrf(texts, [[text for _, text in rows[:12]]]).score)


def test_without_labels_the_dense_model_writes_the_targets(models, tmp_path):
    network = read(models / "translator.pt2")
    (tmp_path / "lines.txt").write_text("\n".join(source for source, _ in pairs(20)))
    splits = prepared(network, tmp_path / "lines.txt", tmp_path / "out", max_length=LONGEST)
    assert splits.task.name == "text-agreement"
    scorer = Scorer(network, splits.task, Rows(splits.train, [np.arange(len(splits.train))], None), "cpu", 0)
    for written, given in zip(scorer.dense_items(), whole(splits.train).inputs[-1].tolist(), strict=True):
        assert written.tokens[: LONGEST - 1] == given[: len(written.tokens)]
    assert scorer.score(network).comparison.metric == 100
    assert scorer.score(lambda ids, *others: network(ids.flip(1), *others)).comparison.metric < 95


def test_a_record_of_translations_needs_a_direction(models, tmp_path):
    network, path = read(models / "translator.pt2"), tmp_path / "pairs.jsonl"
    path.write_text("\n".join(json.dumps({"translation": {"de": de, "en": en}}) for en, de in pairs(20)))
    with pytest.raises(InputError, match=r"one of 'translation\.de', 'translation\.en'"):
        prepared(network, path, tmp_path / "a")
    batch = whole(prepared(network, path, tmp_path / "b", input_columns=["translation.en"]).train)
    assert set(batch.inputs[0].unique().tolist()) == {0, 1, 4, 5, 6}
    assert set(batch.inputs[-1].unique().tolist()) == {0, 1, 7, 8, 9}
    assert prepared(network, path, tmp_path / "c", input_columns=["translation.en"], task="agreement").task.name == (
        "text-agreement"
    )


SAID = [f"{string.ascii_lowercase[2 + at]} Be, de." for at in range(10)]


def write_speech(folder, layout):
    folder.mkdir()
    suffix, rate = (".flac", 44100) if layout == "librispeech" else (".wav", RATE)
    clips = {f"clip-{at}{suffix}": np.stack([tone(at, rate)] * 2, 1) for at in range(len(SAID))}
    if layout == "parquet":
        cells = []
        for samples in clips.values():
            soundfile.write(content := io.BytesIO(), samples, rate, format="WAV")
            cells.append({"bytes": content.getvalue(), "path": None})
        pyarrow.parquet.write_table(pyarrow.table({"audio": cells, "sentence": SAID}), folder / "clips.parquet")
        return folder
    for name, samples in clips.items():
        soundfile.write(folder / name, samples, rate)
    if layout == "table":
        table(folder / "metadata.csv", ["file_name", "transcription"], zip(clips, SAID, strict=True))
    elif layout == "librispeech":
        (folder / "clip.trans.txt").write_text("".join(f"clip-{at} {text}\n" for at, text in enumerate(SAID)))
    elif layout == "beside":
        for at, text in enumerate(SAID):
            (folder / f"clip-{at}.txt").write_text(text)
    return folder


@pytest.fixture(scope="module")
def heard(models):
    """The features of each clip, and what the library writes for them."""
    folder = models / "listener"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    features = extractor([tone(at) for at in range(len(SAID))], sampling_rate=RATE, return_tensors="pt").input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    ids = model.generate(features, max_new_tokens=LONGEST - 4, force_unique_generate_call=True)
    texts = transformers.AutoTokenizer.from_pretrained(folder).batch_decode(ids, skip_special_tokens=True)
    return read(models / "listener.pt2"), features, [text.strip() for text in texts]


@pytest.mark.parametrize("layout", ["table", "beside", "librispeech", "parquet", "unlabelled"])
def test_speech_is_heard_and_scored_as_its_library_does(heard, tmp_path, layout):
    network, features, texts = heard
    splits = prepared(network, write_speech(tmp_path / "speech", layout), tmp_path / "out")
    gaps = (whole(splits.train).inputs[0][:, None] - features).abs().mean((2, 3))
    clips = gaps.argmin(1).tolist()
    assert len(set(clips)) == len(clips) and gaps.amin(1).max() < 0.02

    scorer = Scorer(network, splits.task, Rows(splits.train, [np.arange(len(clips))], None), "cpu", 0)
    items = scorer.dense_items()
    if layout != "librispeech":  # A random model is moved by the slightest change, such as resampling.
        assert [item.text for item in items] == [texts[at] for at in clips] and len(set(texts)) > 2
    if layout == "unlabelled":
        assert (splits.task.name, splits.task.metric(items, items)) == ("transcript-agreement", 100)
        return
    assert [item.reference for item in items] == [SAID[at] for at in clips]
    plain = [SAID[at].lower().replace(",", "").replace(".", "") for at in clips]
    assert splits.task.metric(items, items) == pytest.approx(100 * jiwer.wer(plain, [item.text for item in items]))
    perfect = [item._replace(text=text) for item, text in zip(items, plain, strict=True)]
    assert splits.task.metric(perfect, items) == 0 and splits.task.drop(0, 2) == 200


def test_clips_that_cannot_be_used_are_named(heard, tmp_path):
    folder = write_speech(tmp_path / "speech", "table")
    soundfile.write(folder / "clip-0.wav", tone(0, seconds=1.5), RATE)
    (folder / "clip-1.wav").unlink()
    splits = prepared(heard[0], folder, tmp_path / "a")
    assert len(splits.train) + len(splits.validation) + len(splits.test) == len(SAID) - 2
    assert all(any(words in line for line in splits.warnings) for words in ("longer than 1 s", "'clip-1.wav'"))
    (folder / "clip-2.wav").write_bytes(b"RIFF and nothing more")
    with pytest.raises(InputError, match=r"clip-2\.wav is damaged"):
        prepared(heard[0], folder, tmp_path / "b")
    (write_speech(tmp_path / "other", "unlabelled") / "said.srt").write_text("1")
    with pytest.raises(InputError, match="may hold labels"):
        prepared(heard[0], tmp_path / "other", tmp_path / "c")

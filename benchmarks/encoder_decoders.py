"""T5 and Whisper, through the service: pruned, reloaded by transformers, and scored on what they generate there.

python -m benchmarks.encoder_decoders t5|whisper --data DIR --keep DIR [--minutes 10]

Both get sentences from DIR/stsb. T5 translates them to German and is scored against the dense model's translations.
Whisper hears them as espeak-ng says them, so its speech is synthesised. A result in --keep is scored without a new job.
"""

import argparse
import csv
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.records import save
from service.launch import running_server
from service.settings import Settings

MODELS = {"t5": "google-t5/t5-small", "whisper": "openai/whisper-tiny"}
PREFIX = "translate English to German: "
VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb+f4")
MACS, TRAINING_ROWS, WORDS_A_MINUTE = 0.8, 400, 140


def sentences(path: Path, count: int) -> list[str]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(dict.fromkeys(row[0] for row in csv.reader(file)))[:count]


def write_data(name: str, texts: list[str], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if name == "t5":
        (folder / "sentences.txt").write_text("\n".join(texts), encoding="utf-8")
        return folder
    for at, text in enumerate(texts):
        voice = ["-v", VOICES[at % len(VOICES)], "-s", str(WORDS_A_MINUTE)]
        subprocess.run(["espeak-ng", *voice, "-w", folder / f"{at}.wav", "--stdin"], input=text.encode(), check=True)
    with (folder / "metadata.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("file_name", "transcription"), *((f"{at}.wav", x) for at, x in enumerate(texts))])
    return folder


def generate(name: str, model: str | Path, texts: list[str], data: Path) -> list[str]:
    from transformers import AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, AutoProcessor

    processor = AutoProcessor.from_pretrained(model, trust_remote_code=True)
    if name == "t5":
        kind, inputs = AutoModelForSeq2SeqLM, processor([PREFIX + x for x in texts], padding=True, return_tensors="pt")
    else:
        import soundfile
        from scipy.signal import resample_poly

        read = (soundfile.read(data / f"{at}.wav", dtype="float32") for at in range(len(texts)))
        clips = [resample_poly(samples, 16000, rate) for samples, rate in read]
        kind, inputs = AutoModelForSpeechSeq2Seq, processor(clips, sampling_rate=16000, return_tensors="pt")
    written = kind.from_pretrained(model, trust_remote_code=True).generate(**inputs, max_new_tokens=64)
    return [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)]


def score(name: str, written: list[str], references: list[str]) -> float:
    import jiwer
    import sacrebleu

    if name == "t5":
        return sacrebleu.corpus_chrf(written, [references]).score
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    return 100 * jiwer.wer(plain(references), plain(written))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds stsb/")
    parser.add_argument("--keep", type=Path, required=True, help="the folder for the data and the job's result")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--test-rows", type=int, default=100)
    options = parser.parse_args()
    name, keep, result = options.name, options.keep, options.keep / "result"
    train = sentences(options.data / "stsb" / "train.csv", TRAINING_ROWS)
    test = [text for text in sentences(options.data / "stsb" / "test.csv", 1000) if text not in train]
    test = test[: options.test_rows]
    if not result.exists():
        job: dict[str, Any] = {"test": write_data(name, test, keep / "heldout"), "minutes": options.minutes}
        job["spec"] = {"data": {"prefix": PREFIX} if name == "t5" else {}}
        with (
            tempfile.TemporaryDirectory() as home,
            running_server(Settings(home=Path(home), log_level="warning")) as server,
            server.client() as client,
        ):
            data = write_data(name, train, keep / "data")
            client.submit(f"hf:{MODELS[name]}", data, macs=MACS, **job).wait().download(result)
    report = json.loads((result / "report.json").read_text())
    dense, pruned = (generate(name, model, test, keep / "heldout") for model in (MODELS[name], result / "pretrained"))
    references, sides = dense if name == "t5" else test, {"dense": dense, "pruned": pruned}
    results = {
        "model": MODELS[name],
        "data": "English sentences of STS-B" + ", synthesised by espeak-ng" * (name == "whisper"),
        "minutes": report["spec"]["budget"]["minutes"],
        "test_rows": report["samples"],
        "macs": round(report["pruned"]["macs"] / report["dense"]["macs"], 3),
        "metric": report["metric_name"],
        "reported": {side: round(report[side]["metric"], 2) for side in sides},
        "in_transformers": {side: round(score(name, texts, references), 2) for side, texts in sides.items()},
        "generation": report["generation"],
    }
    print(json.dumps(save(name, results), indent=1))


if __name__ == "__main__":
    main()

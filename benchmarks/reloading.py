"""Use pretrained/ folders as their owner would, in a process that cannot import Prunery.

    python -P benchmarks/reloading.py RESULT...

Each result holds pretrained/, and in call.pt some inputs. The outputs must be those of its model.pt2, or without one
those in call.pt. A usage.py is run too. What went wrong, or null, is printed as JSON for each.
"""

import json
import runpy
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers

TEXTS = ["a good film", "bad"]


def check(result: Path) -> None:
    folder, call = result / "pretrained", torch.load(result / "call.pt")
    if (result / "model.pt2").exists():
        with torch.no_grad():
            call["outputs"] = torch.export.load(result / "model.pt2").module()(**call["inputs"])
    config = json.loads((folder / "config.json").read_bytes())
    plain = getattr(transformers, config["architectures"][0])
    kind, trust = plain, {}
    if "auto_map" in config:
        kind, trust = getattr(transformers, next(iter(config["auto_map"]))), {"trust_remote_code": True}
        _must_refuse(plain, folder)
    model, found = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **trust)
    assert not found["missing_keys"], f"It lacks {sorted(found['missing_keys'])}."
    _must_match(model, call)
    if model.can_generate():
        prompt = call["inputs"][model.main_input_name][-1:]
        _generate(model, prompt if prompt.is_floating_point() else prompt[:, :6])
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        _must_match(kind.from_pretrained(scratch, dtype=torch.float32, **trust), call)
    if (folder / "modules.json").exists():
        _encode(folder, call, trust)
    elif (folder / "tokenizer_config.json").exists() and "ForSequenceClassification" in plain.__name__:
        _classify_and_train(kind, folder, trust)
    elif (folder / "preprocessor_config.json").exists() and "ForImageClassification" in plain.__name__:
        from PIL import Image

        found = transformers.pipeline("image-classification", folder, **trust)(Image.new("RGB", (50, 40)))
        assert found[0]["label"] in config["id2label"].values()
    if (result / "usage.py").exists():
        runpy.run_path(str(result / "usage.py"))


def _must_refuse(kind: Any, folder: Path) -> None:
    try:
        kind.from_pretrained(folder)
    except (RuntimeError, ValueError):
        return
    raise AssertionError("It loads without its loader.")


@torch.no_grad()
def _must_match(model: Any, call: dict[str, Any]) -> None:
    name, expected = next(iter(call["outputs"].items()))
    _assert_close(model(**call["inputs"], return_dict=True)[name], expected)


def _assert_close(got: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))


def _generate(model: Any, prompt: torch.Tensor) -> None:
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    cached, plain = (model.generate(prompt, use_cache=use_cache, **options) for use_cache in (True, False))
    assert torch.equal(cached.sequences, plain.sequences), "It generates other tokens with its cache."
    _assert_close(torch.stack(cached.logits), torch.stack(plain.logits))


@torch.no_grad()
def _encode(folder: Path, call: dict[str, Any], trust: dict[str, bool]) -> None:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", **trust).eval()
    expected = call["outputs"]["sentence_embedding"]
    _assert_close(model(dict(call["inputs"]))["sentence_embedding"], expected)
    assert model.encode(TEXTS).shape == (len(TEXTS), expected.shape[1])


def _classify_and_train(kind: Any, folder: Path, trust: dict[str, bool]) -> None:
    classify = transformers.pipeline("text-classification", str(folder), **trust)
    model, tokenizer = classify.model, classify.tokenizer
    assert classify(TEXTS)[0]["label"] in model.config.id2label.values()
    rows = [{**tokenizer(text), "labels": label} for label, text in enumerate(TEXTS)]
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    before = model(**batch).logits
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(scratch, max_steps=1, use_cpu=True, save_strategy="no")
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        trainer.train()
        trainer.save_model()
        after = model.eval()(**batch).logits
        assert not torch.equal(after, before), "A step of Trainer changed nothing."
        torch.testing.assert_close(kind.from_pretrained(scratch, **trust)(**batch).logits, after)


def main(results: list[str]) -> None:
    sys.modules.update(dict.fromkeys(("prunery", "pruning", "search", "service")))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failures: dict[str, str | None] = dict.fromkeys(results)
    with redirect_stdout(sys.stderr):
        for result in results:
            try:
                check(Path(result))
            except Exception as error:
                traceback.print_exc()
                failures[result] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    print(json.dumps(failures))


if __name__ == "__main__":
    main(sys.argv[1:])

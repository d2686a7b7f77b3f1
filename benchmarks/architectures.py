"""Whether a pruned transformers model goes back into its library, with and without --stock.

    python -m benchmarks.architectures --work DIR                 # 30 architectures drawn by seed, tiny and random
    python -m benchmarks.architectures --work DIR MODEL...        # hub names or folders

Each model is cut by 30% without data, and loses one branch or block. What is finished in DIR is not done again.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.records import save
from prunery._export import first_lines
from prunery._pretrained import PRETRAINED, PRETRAINED_ZIP
from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.archive.samples import sample_inputs
from pruning.checkpoint import write_checkpoint, write_recipe
from pruning.cutter import open_cutter
from pruning.graph.network import Network
from pruning.libraries import as_archive
from pruning.libraries.pretrained.writing import write_pretrained
from pruning.options import CutOptions
from pruning.origin.source_dtype import round_to_source

TASKS = ("CAUSAL_LM", "SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION")
_MODES = ("free", "stock")
_MOST_PARAMETERS = 3_000_000
_TINY = {
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth": 3,
    r"num_(key_value|kv)_heads": 2,
    r"(num|n)_(attention_)?heads?|(en|de)coder_attention_heads": 4,
    r"head_dim|d_head|d_kv": 16,
    r"rotary_dim": 8,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|pooler_hidden_size": 64,
    r"\w*intermediate_size|\w*ffn_dim|d_ff|dff|d_inner|ffn_hidden_size|hidden_dim": 96,
    r"vocab_size": 99,
    r"num_(local_)?experts|n_routed_experts": 8,
    r"image_size": 64,
}
"""Sizes by the pattern of a config field's name."""


def tiny_model(kind: Any) -> Any:
    defaults = kind.config_class().to_dict()
    sizes = {name: size for pattern, size in _TINY.items() for name in defaults if re.fullmatch(pattern, name)}
    settings = {name: size for name, size in sizes.items() if type(defaults[name]) is int}
    settings |= {name: 3 + at for at, name in enumerate(defaults) if name.endswith("_token_id")}
    settings |= {"pad_token_id": 1, "is_decoder": True} if "ForCausalLM" in kind.__name__ else {"pad_token_id": 1}
    config = kind.config_class(**{name: value for name, value in settings.items() if name in defaults})
    with torch.device("meta"):
        if kind(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("It does not get small this way.")
    torch.manual_seed(0)
    model = kind(config).eval()
    # Fresh norms and biases are all alike, which would hide one that went to the wrong place.
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter) * 0.05)
    side = getattr(config, "image_size", 64)
    model(torch.randint(6, 99, (2, 30)) if model.main_input_name == "input_ids" else torch.randn(2, 3, side, side))
    return model


def drawn(seed: int, work: Path, passed_over: list[str]) -> Iterator[tuple[str, Path]]:
    """One class of each architecture, in random order. Those whose tiny dense model does not run are passed over."""
    classes: dict[str, list[str]] = {}
    for task in TASKS:
        for architecture, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            classes.setdefault(architecture, []).append(names if isinstance(names, str) else names[0])
    generator, taken = random.Random(seed), set()
    for architecture in generator.sample(sorted(classes), len(classes)):
        if (name := generator.choice(classes[architecture])) in taken:
            continue
        taken.add(name)
        try:
            if not (work / name / "dense").exists():
                tiny_model(getattr(transformers, name)).save_pretrained(work / name / "dense")
        except Exception:
            passed_over.append(name)
        else:
            yield name, work / name / "dense"


def cut_and_write(dense: Network, stock: bool, out: Path, ratio: float = 0.3, whole: bool = False) -> dict[str, Any]:
    """Unless `whole`, the graph stands in for model.pt2, which is traced from it and would take most of the time."""
    inputs = sample_inputs(dense.signature, seed=1)
    cutter = open_cutter(dense, inputs, CutOptions(criterion="l2", stock=stock)).proven(inputs)
    cutter.rank_by_weights()
    dropped = [branch.name for branch in cutter.analysis.branches[:1]]
    if not cutter.widths.dimensions and not dropped:
        return {"refused": "Nothing can be cut."}
    cut = cutter.cut(cutter.widths.uniform(ratio).with_choices("drop", dict.fromkeys(dropped, 0)))
    out.mkdir(parents=True, exist_ok=True)
    round_to_source(cut.network)
    (write_checkpoint if whole else write_recipe)(cut, dense, out)
    written = write_pretrained(dense, cut.network, inputs, out)
    if not written.kind:
        return {"refused": written.warnings[0]}
    shutil.unpack_archive(out / PRETRAINED_ZIP, out / PRETRAINED)
    (out / PRETRAINED_ZIP).unlink()
    with torch.no_grad():
        outputs = dict(zip(dense.signature.outputs, cut.network(*inputs), strict=True))
    torch.save({"inputs": dict(zip(dense.signature.inputs, inputs, strict=True)), "outputs": outputs}, out / "call.pt")
    return {
        "loads_as": written.kind,
        "params_kept": round(cut.network.count_parameters() / dense.count_parameters(), 3),
        "cut": [dimension.name for dimension in cutter.widths.dimensions] if stock else len(cutter.widths.dimensions),
        "dropped": dropped,
        "weights_mb": round((out / "pretrained" / "model.safetensors").stat().st_size / 1e6, 2),
    }


def reload_without_prunery(results: list[Path], work: Path) -> dict[str, str | None]:
    command = [sys.executable, "-P", Path(__file__).with_name("reloading.py"), *results]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(work / "modules")}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def measure(source: str | Path, folder: Path, whole: bool) -> dict[str, Any]:
    record, archive = folder / "record.json", folder / "dense.pt2"
    if not record.exists():
        folder.mkdir(parents=True, exist_ok=True)
        try:
            dense = read(archive if archive.exists() else as_archive(source, archive))
            found = {mode: cut_and_write(dense, mode == "stock", folder / mode, whole=whole) for mode in _MODES}
        except InputError as error:
            found = {mode: {"refused": error.detail} for mode in _MODES}
        except Exception as error:
            traceback.print_exc()
            found = {mode: {"failed": f"{type(error).__name__}: {first_lines(error)}"} for mode in _MODES}
        record.write_text(json.dumps(found).replace(f"{sysconfig.get_path('purelib')}/", ""))
        print(folder.name, found, flush=True)
    return json.loads(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options, passed_over = parser.parse_args(), list[str]()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sources = [(Path(model).name, model) for model in options.models] or drawn(options.seed, options.work, passed_over)
    rows = {
        name: measure(source, options.work / name, whole=bool(options.models))
        for _, (name, source) in zip(range(options.count), sources, strict=False)
    }
    written = {
        options.work / name / mode: row for name in rows for mode, row in rows[name].items() if "loads_as" in row
    }
    for result, failure in reload_without_prunery(list(written), options.work).items():
        written[Path(result)] |= {"failed": failure} if failure else {}
    shutil.rmtree(options.work / "modules", ignore_errors=True)
    outcomes = {
        name: next((kind for kind in ("failed", "refused") if any(kind in row for row in modes.values())), "passed")
        for name, modes in rows.items()
    }
    counts = {kind: [*outcomes.values()].count(kind) for kind in ("passed", "refused", "failed")}
    record = {"transformers": transformers.__version__, **counts, "models": rows}
    draw = {} if options.models else {"seed": options.seed, "no_tiny_model": passed_over}
    save("architectures-real" if options.models else f"architectures-seed{options.seed}", record | draw)
    print(counts, {name: outcome for name, outcome in outcomes.items() if outcome != "passed"})


if __name__ == "__main__":
    main()

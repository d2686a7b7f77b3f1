"""How many models can be pruned unaided, by us and by Torch-Pruning.

python -m benchmarks.coverage --models DIR            the zoo in DIR/zoo.py
python -m benchmarks.coverage --timm 40 --seed 0      one small model from each of 40 timm families
python -m benchmarks.coverage --scaling               analysis time against depth
"""

import argparse
import multiprocessing
import random
import signal
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torch._dynamo
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import prunery
from benchmarks.records import import_file, save
from pruning.archive.reader import read
from pruning.archive.writer import write
from pruning.cutter import Cutter
from pruning.modifiers.base import Subject
from pruning.options import CutOptions
from pruning.structure.analysis import Analysis, analyse
from pruning.structure.proof import prove

Build = Callable[[], tuple[nn.Module, tuple[Tensor, ...]]]
RATIO, LEAST_SAVING, MOST_PARAMETERS, PATIENCE_SECONDS = 0.3, 0.25, 30e6, 600
PEER_CPU_SECONDS = 10
"""It takes a second or two on most models, and never returns on some."""
ZOO_FAMILIES = """
    resnet densenet efficientnet mobilenetv3 regnet convnext vgg swin_transformer inception_v3 vision_transformer
    mobilevit ghostnet res2net resnest byobnet metaformer hrnet cspnet deit mlp_mixer levit efficientformer
"""


def ours(model: nn.Module, inputs: tuple[Tensor, ...], folder: Path, device: str) -> tuple[dict[str, Any], Analysis]:
    dense = read(folder / "dense.pt2").to(device)
    start = time.process_time()
    analysis = analyse(dense)
    row: dict[str, Any] = {"analysis_seconds": round(time.process_time() - start, 3)}
    proof = prove(analysis, [tensor.to(device) for tensor in inputs])
    cutter = Cutter(Subject(proof.analysis, CutOptions(criterion="l2")))
    cutter.rank_by_weights()
    pruned = cutter.cut(cutter.widths.uniform(RATIO)).network.to("cpu")
    write(pruned, folder / "pruned.pt2")
    loaded = torch.export.load(folder / "pruned.pt2").module()
    row["saving"] = round(1 - pruned.count_parameters() / dense.count_parameters(), 3)
    if proof.failed or not proof.could_fail:
        row["fault"] = f"miswired: {next(iter(proof.failed), 'the proofs could not fail')}"
    elif not all(_is_right(model, loaded, pruned, _resized(inputs, batch)) for batch in (1, 3)):
        row["fault"] = "wrong outputs after reloading"
    elif row["saving"] < LEAST_SAVING:
        locks = Counter(
            lock.reason for lock in analysis.locks() for _ in range(lock.width) if "model's" not in lock.reason
        )
        row["fault"] = f"locked: {locks.most_common(1)[0][0] if locks else 'most weights make the output'}"
    return row, analysis


def peer(model: nn.Module, inputs: tuple[Tensor, ...], analysis: Analysis) -> dict[str, Any]:
    """Torch-Pruning as its README shows, told which layers make the outputs and nothing else."""
    import torch_pruning

    modules = dict(model.named_modules())
    last = [modules[lock.layer] for lock in analysis.locks() if "output" in lock.reason and lock.layer in modules]
    last = [module for module in last if not isinstance(module, nn.Embedding)] + _tied_heads(model)
    before, shapes = _count(model), [_shapes(model, _resized(inputs, batch)) for batch in (1, 3)]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    with torch.enable_grad():
        torch_pruning.pruner.BasePruner(model, inputs, importance, pruning_ratio=RATIO, ignored_layers=last).step()
    row: dict[str, Any] = {"saving": round(1 - _count(model) / before, 3)}
    if shapes != [_shapes(model, _resized(inputs, batch)) for batch in (1, 3)]:
        row["fault"] = "the outputs changed shape"
    elif row["saving"] < LEAST_SAVING:
        row["fault"] = "too little removed"
    return row


def _tied_heads(model: nn.Module) -> list[nn.Module]:
    """Output layers that share their weights with an embedding go by the embedding's name in our analysis."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return [module for module in model.modules() if isinstance(module, nn.Linear) and id(module.weight) in tables]


def _is_right(model: nn.Module, loaded: nn.Module, pruned: Callable, inputs: tuple[Tensor, ...]) -> bool:
    got = _tensors(loaded(*inputs))
    alike = [torch.allclose(a, b, 1e-3, 1e-4, equal_nan=True) for a, b in zip(got, pruned(*inputs), strict=True)]
    return all(alike) and [tensor.shape for tensor in got] == _shapes(model, inputs)


def _tensors(outputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]


def _shapes(model: nn.Module, inputs: tuple[Tensor, ...]) -> list[torch.Size]:
    return [tensor.shape for tensor in _tensors(model(*inputs))]


def _resized(inputs: tuple[Tensor, ...], batch: int) -> tuple[Tensor, ...]:
    return tuple(tensor[torch.arange(batch) % len(tensor)] for tensor in inputs)


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _measure(build: Build, device: str, results: Any) -> None:
    """Sends each column as it is done, so that a peer that hangs or dies costs only its own."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    column = "export"
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            model, inputs = build()
            prunery.export(model, inputs, Path(folder) / "dense.pt2")
            if read(Path(folder) / "dense.pt2").signature.fixed_batch:
                raise ValueError("the batch cannot be dynamic")
            column = "ours"
            row, analysis = ours(model, inputs, Path(folder), device)
            results.send({column: row})
            column = "peer"
            signal.setitimer(signal.ITIMER_PROF, PEER_CPU_SECONDS)
            results.send({column: peer(model, inputs, analysis)})
        except Exception as error:
            results.send({column: {"fault": f"crashed: {type(error).__name__}: {str(error).splitlines()[0][:90]}"}})


def measure(build: Build, device: str) -> dict[str, dict[str, Any]]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_measure, args=(build, device, sender))
    process.start()
    sender.close()
    row = {"ours": {"fault": "did not finish"}, "peer": {"fault": "did not finish"}}
    try:
        while receiver.poll(PATIENCE_SECONDS):
            row |= receiver.recv()
    except EOFError:
        pass
    process.kill()
    process.join()
    return row


def timm_models(count: int, seed: int) -> dict[str, Build]:
    """Families in a seeded order, each by the smallest of the models that its weights were published for."""
    families = sorted(set(timm.list_modules()) - set(ZOO_FAMILIES.split()))
    random.Random(seed).shuffle(families)
    found: dict[str, Build] = {}
    for family in families:
        names = sorted(
            {name.split(".")[0] for name in timm.list_models(module=family, pretrained=True)}, key=lambda n: (len(n), n)
        )
        small = [name for name in names if any(word in name for word in ("tiny", "nano", "small", "xs", "atto"))]
        sizes = {name: _size_on_meta(name) for name in dict.fromkeys(small[:3] + names[:3])}
        if sizes and min(sizes.values()) <= MOST_PARAMETERS:
            name = min(sizes, key=sizes.__getitem__)
            found[name] = partial(_from_timm, name)
        if len(found) == count:
            break
    return found


def _size_on_meta(name: str) -> float:
    try:
        with torch.device("meta"):
            return _count(timm.create_model(name))
    except (RuntimeError, NotImplementedError):
        return float("inf")


def _from_timm(name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    torch.manual_seed(0)
    model = timm.create_model(name).eval()
    return model, (torch.randn(2, *model.pretrained_cfg["input_size"]),)


def scaling() -> dict[str, float]:
    from timm.models.vision_transformer import VisionTransformer

    seconds = {}
    for depth in (6, 60):
        model = VisionTransformer(img_size=64, embed_dim=192, depth=depth, num_heads=3).eval()
        with tempfile.TemporaryDirectory() as folder:
            network = read(prunery.export(model, (torch.randn(2, 3, 64, 64),), Path(folder) / "model.pt2"))
        laps = []
        for _ in range(5):
            start = time.process_time()
            analyse(network)
            laps.append(time.process_time() - start)
        seconds[f"{depth} blocks"] = round(min(laps), 4)
    return seconds | {"ratio": round(seconds["60 blocks"] / seconds["6 blocks"], 1)}


def _cell(result: dict[str, Any]) -> str:
    return result.get("fault") or f"pass, {result['saving']:.0%} fewer"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--models", type=Path)
    which.add_argument("--timm", type=int)
    which.add_argument("--scaling", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--device", default="cpu", help="where we prove and cut; the peer stays on the CPU")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.scaling:
        print(save("scaling", scaling()))
        return
    builds = import_file(options.models / "zoo.py").ZOO if options.models else timm_models(options.timm, options.seed)
    rows = {}
    print(f"{'model':34}{'Prunery':44}Torch-Pruning")
    for name in options.only or builds:
        row = rows[name] = measure(builds[name], options.device)
        cells = (
            [f"does not export: {_cell(row['export'])}"]
            if "export" in row
            else [_cell(row[c]) for c in ("ours", "peer")]
        )
        print(f"{name:34}" + "".join(f"{cell:42}  " for cell in cells), flush=True)
    exported = [row for row in rows.values() if "export" not in row]
    passed = {column: sum("fault" not in row[column] for row in exported) for column in ("ours", "peer")}
    slowest = max(row["ours"].get("analysis_seconds", 0) for row in exported)
    print(
        f"Of {len(exported)}: Prunery {passed['ours']}, Torch-Pruning {passed['peer']}. Slowest analysis {slowest} s."
    )
    save(
        "coverage-zoo" if options.models else "coverage-timm",
        {"device": options.device, "passed": passed, "models": rows},
    )


if __name__ == "__main__":
    main()

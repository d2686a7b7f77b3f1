"""The peer that prunes first and quantises afterwards: Torch-Pruning, a fine-tune, then ONNX Runtime's quantiser."""

import copy
import math
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
import torch_pruning
from torch import Tensor, nn

from benchmarks import stock
from benchmarks.stock import Labelled
from pruning.training.augment import flip, shift
from pruning.training.precision import has_bfloat16

BATCH, RATES, RATE_SHARE, BISECTIONS = 32, (0.003, 0.01, 0.03), 0.04, 5


def prune_then_quantise(
    name: str, train: Labelled, validation: Labelled, dense_file: Path, speedup: float, seconds: float, path: Path
) -> None:
    """The mildest global magnitude cut whose int8 file reaches the speed-up, then trained for the time left."""
    end, dense = time.monotonic() + seconds, timm.create_model(name.removeprefix("timm:"), pretrained=True).eval()
    (x, y), (held_x, held_y), dense_run = _tensors(train), _tensors(validation), stock.load(dense_file)

    def cut(ratio: float) -> nn.Module:
        model, importance = copy.deepcopy(dense), torch_pruning.importance.GroupMagnitudeImportance(p=2)
        settings = {"global_pruning": True, "max_pruning_ratio": 0.8, "round_to": 8}
        ignored = [model.get_classifier()]
        torch_pruning.pruner.BasePruner(
            model, x[:1], importance, pruning_ratio=ratio, ignored_layers=ignored, **settings
        ).step()
        return model.eval()

    def quantise(model: nn.Module, rows: int) -> None:
        program = torch.export.export(model.to(memory_format=torch.contiguous_format), (x[:1],))
        stock.quantise_in_onnxruntime(stock.export(program, path.with_stem("pruned-float")), path, train.feeds[:rows])

    @torch.no_grad()
    def held_out_loss(model: nn.Module) -> float:
        return F.cross_entropy(torch.cat([model(part) for part in held_x.split(20)])[:, train.classes], held_y).item()

    def trained(model: nn.Module, rate: float, seconds: float) -> nn.Module:
        model = copy.deepcopy(model).to(memory_format=torch.channels_last).train()
        optimiser = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
        generator, start = torch.Generator().manual_seed(0), time.monotonic()
        while (progress := (time.monotonic() - start) / seconds) < 1:
            optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * progress)) / 2
            rows = torch.randint(len(x), (BATCH,), generator=generator)
            images = shift(flip(x[rows], generator), generator).contiguous(memory_format=torch.channels_last)
            optimiser.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(images.device)):
                loss = F.cross_entropy(model(images)[:, train.classes], y[rows])
            loss.backward()
            optimiser.step()
        return model.eval()

    low, high = 0.1, 0.7
    for _ in range(BISECTIONS):
        quantise(cut(middle := (low + high) / 2), 2)
        ms = stock.latencies_ms({"dense": dense_run, "cut": stock.load(path)}, train.feeds[0], 0)
        low, high = (low, middle) if ms["dense"] / ms["cut"] >= speedup else (middle, high)
    tried = {rate: trained(cut(high), rate, RATE_SHARE * seconds) for rate in RATES}
    rate, model = min(tried.items(), key=lambda entry: held_out_loss(entry[1]))
    print(f"Torch-Pruning cuts at ratio {high:.3f} and trains at rate {rate}.", flush=True)
    quantise(trained(model, rate, max(end - time.monotonic(), 1)), 128)


def _tensors(data: Labelled) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(np.concatenate([feed["x"] for feed in data.feeds])), torch.tensor(data.labels)

"""Torch-Pruning on a CIFAR ResNet at half the MACs, given the same data, augmentation and wall time as our search.

python -m benchmarks.peers magnitude|optuna --data DIR --models DIR [--depth 56] [--minutes 20] [--rate R]

`magnitude` is one global cut and a fine-tune, as Torch-Pruning's README teaches. `optuna` first spends a quarter of the
time on TPE over per-layer ratios. Both train on labels with SGD, channels-last and in bfloat16 where the CPU has it,
and pick a learning rate on held-out training images. That brief test favours low rates, so --rate fixes one instead.
"""

import argparse
import copy
import math
import tempfile
import time
from pathlib import Path

import optuna
import torch
import torch.nn.functional as F
import torch_pruning
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.records import save
from benchmarks.workloads import Cifar
from pruning.training.augment import flip, shift
from pruning.training.layout import hold_layout
from pruning.training.precision import has_bfloat16

BATCH, HELD_OUT, RATES = 64, 1000, (0.003, 0.01, 0.03)
SEARCH_SHARE, RATE_SHARE = 0.25, 0.03


class Peer:
    def __init__(self, cifar: Cifar, depth: int) -> None:
        self.dense, (x, y) = cifar.module(depth), cifar.arrays("train")
        self.x, self.y, self.held_out = x[HELD_OUT:], y[HELD_OUT:], (x[:HELD_OUT], y[:HELD_OUT])
        self.layers = [name for name, _ in self.dense.named_modules() if name.endswith(".conv1")]
        self.dense_flops = self.flops(self.dense)

    def cut(self, ratio: float, weights: dict[str, float] | None) -> nn.Module:
        """Only the widths inside blocks: Torch-Pruning cannot follow the padded shortcuts."""
        model = copy.deepcopy(self.dense)
        modules = dict(model.named_modules())
        torch_pruning.pruner.BasePruner(
            model,
            self.x[:1],
            torch_pruning.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=ratio,
            pruning_ratio_dict={modules[name]: min(ratio * weight, 0.9) for name, weight in (weights or {}).items()},
            global_pruning=weights is None,
            max_pruning_ratio=0.95,
            ignored_layers=[
                module
                for name, module in modules.items()
                if isinstance(module, nn.Conv2d | nn.Linear) and name not in self.layers
            ],
        ).step()
        return model

    def halved(self, weights: dict[str, float] | None = None) -> nn.Module:
        low, high = 0.2, 0.9
        for _ in range(7):
            middle = (low + high) / 2
            low, high = (low, middle) if self.share(self.cut(middle, weights)) <= 0.5 else (middle, high)
        return self.cut(high, weights)

    def share(self, model: nn.Module) -> float:
        return self.flops(model) / self.dense_flops

    def flops(self, model: nn.Module) -> int:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model.eval()(self.x[:1])
        return counter.get_total_flops()

    @torch.no_grad()
    def loss(self, model: nn.Module) -> float:
        x, y = self.held_out
        return F.cross_entropy(torch.cat([model.eval()(part) for part in x.split(100)]), y).item()

    def searched(self, seconds: float) -> nn.Module:
        def objective(trial: optuna.Trial) -> float:
            model = self.halved({name: trial.suggest_float(name, 0.5, 1.5) for name in self.layers})
            torch.optim.swa_utils.update_bn(self.x[:512].split(128), model)
            return self.loss(model)

        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        study.optimize(objective, timeout=seconds)
        return self.halved(study.best_params)

    def trained(self, model: nn.Module, rate: float, seconds: float) -> nn.Module:
        model = copy.deepcopy(model).to(memory_format=torch.channels_last).train()
        for module in model.modules():
            # Without this, the gradient turns channels-first at the pooling and the shortcuts, and steps take longer.
            if isinstance(module, nn.BatchNorm2d) or hasattr(module, "shortcut"):
                module.register_forward_hook(lambda module, inputs, output: hold_layout(output))
        optimiser = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
        generator, start = torch.Generator().manual_seed(0), time.monotonic()
        while (progress := (time.monotonic() - start) / seconds) < 1:
            optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * progress)) / 2
            rows = torch.randint(len(self.x), (BATCH,), generator=generator)
            images = shift(flip(self.x[rows], generator), generator).contiguous(memory_format=torch.channels_last)
            optimiser.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(images.device)):
                loss = F.cross_entropy(model(images), self.y[rows])
            loss.backward()
            optimiser.step()
        return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row", choices=("magnitude", "optuna"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--depth", type=int, default=56)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        cifar, seconds = Cifar(options.data, options.models, Path(folder)), options.minutes * 60
        peer, start = Peer(cifar, options.depth), time.monotonic()
        model = peer.searched(SEARCH_SHARE * seconds) if options.row == "optuna" else peer.halved()
        if (rate := options.rate) is None:
            tried = {rate: peer.trained(model, rate, RATE_SHARE * seconds) for rate in RATES}
            rate, model = min(tried.items(), key=lambda entry: peer.loss(entry[1]))
        model = peer.trained(model, rate, max(start + seconds - time.monotonic(), 1))
        result = {"seconds": round(time.monotonic() - start), "rate": rate, "macs": round(peer.share(model), 4)}
        print(save(f"peer-{options.row}-resnet{options.depth}", result | cifar.accuracy(model)))


if __name__ == "__main__":
    main()

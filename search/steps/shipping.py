"""Building the file that would be shipped, and measuring that very file."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.graph.network import Network
from pruning.plan import Scheme
from pruning.scoring import Score, Scorer
from pruning.tasks.intervals import Comparison
from search.records import Baseline, Quantisation, Timing
from search.steps.prepared_job import PreparedJob


@dataclass(frozen=True)
class Shipped:
    size_mb: float
    quantisation: Quantisation | None


def build(job: PreparedJob, network: Network, scheme: Scheme, folder: Path, is_draft: bool = False) -> Shipped:
    folder.mkdir(parents=True, exist_ok=True)
    source = job.dense_source(scheme) if network is job.dense else job.source(network, scheme)
    int8 = job.runtime.build(replace(source, is_draft=is_draft), folder)
    if job.spec.cuts.trim_vocabulary:
        (folder / TOKENIZER_FILE).write_text(network.extras[TOKENIZER_FILE], encoding="utf-8")
    if not int8:
        return Shipped(job.runtime.size_mb(folder), None)
    present = {node.name for node in network.graph.nodes}
    layers = dict.fromkeys(layer.name for layer in job.analysis.ledger.layers if layer.node in present)
    quantisation = Quantisation(
        method=scheme.activations,
        reduce_range=scheme.model_copy(update={"float_layers": ()}) not in job.runtime.full_range_schemes,
        int8_layers=[name for name in layers if name in int8],
        float_layers=[name for name in layers if name not in int8],
    )
    return Shipped(job.runtime.size_mb(folder), quantisation)


def score_files(job: PreparedJob, folder: Path, scorer: Scorer) -> Score:
    """On all of this worker's threads, however few the model is timed on."""
    runtime = replace(job.runtime, threads=torch.get_num_threads())
    return scorer.score(job.fed_as_dense(runtime.load(folder, job.dense.signature), folder))


def as_baseline(scored: Comparison, timing: Timing, size_mb: float) -> Baseline:
    return Baseline(
        metric=scored.metric, drop=scored.drop, speedup=timing.speedup, latency_ms=timing.latency_ms, size_mb=size_mb
    )

"""What needs no data, search or server: explaining a model, and one uniform cut."""

import tempfile
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.archive.samples import sample_inputs
from pruning.archive.smoke_test import check_runs
from pruning.checkpoint import MODEL_FILE, write_checkpoint
from pruning.cutter import open_cutter
from pruning.graph.batch_axes import original_inputs
from pruning.graph.network import Network
from pruning.libraries.pretrained.writing import write_pretrained
from pruning.options import CutOptions
from pruning.origin.source_dtype import round_to_source
from pruning.runtimes.base import Source
from pruning.runtimes.options import LatencyOptions
from pruning.structure.counting import node_macs
from search.model_summary import ModelSummary
from search.report import Report
from search.steps.context import StepContext
from search.steps.reports import Counts, count_file, write_report
from search.steps.stopwatch import SHORT, Stopwatch
from search.steps.summary import model_warnings, summarise, why_nothing_can_be_cut

_NOT_REPAIRED = "With no data, the model was neither repaired nor scored: expect a large loss until it is fine-tuned."


def inspect_model(path: Path, cuts: CutOptions) -> ModelSummary:
    network = _read_checked(path)
    return summarise(open_cutter(network, _sample(network), cuts))


def prune_once(path: Path, ratio: float, cuts: CutOptions, latency: LatencyOptions, out: Path) -> Report:
    if not 0 <= ratio < 1:
        remedy = f"Did you mean {ratio / 100:g}?" if 1 < ratio < 100 else "Give one such as 0.3."
        raise InputError("bad_ratio", f"The ratio is the share to remove, from 0 up to 1, but is {ratio:g}.", remedy)
    if cuts.criterion == "reconstruction":
        detail = "The reconstruction criterion needs data, and this command takes none."
        raise InputError("needs_data", detail, "Choose l1, l2 or fpgm, or use `prunery run`.")
    dense, timer = _read_checked(path), StepContext().timer(latency)
    runtime = timer.runtime
    cutter = open_cutter(dense, _sample(dense), cuts.model_copy(update={"criterion": cuts.criterion or "l2"}))
    cutter = cutter.proven(sample_inputs(dense.signature))
    if not cutter.widths.dimensions:
        remedy = "`prunery inspect` lists every lock."
        raise InputError("nothing_to_cut", why_nothing_can_be_cut(cutter.analysis), remedy)

    cutter.rank_by_weights()
    cut = cutter.cut(cutter.widths.uniform(ratio))
    round_to_source(cut.network)
    write_checkpoint(cut, dense, out)

    pruned = read(out / MODEL_FILE)
    counts, sparsity = count_file(cutter, pruned, _sample(dense))
    pretrained = write_pretrained(dense, pruned, sample_inputs(dense.signature), out)
    inputs = sample_inputs(dense.signature, latency.batch)
    runtime.build(Source(cut.network, inputs, cutter.analysis.ledger.layers), out)
    with tempfile.TemporaryDirectory() as scratch:
        stopwatch = Stopwatch(Source(dense, inputs), timer, Path(scratch) / "dense")
        timing, dense_mb = stopwatch.time_files(out, SHORT), stopwatch.dense_size_mb
    return write_report(
        out,
        Counts(node_macs(cutter.analysis).total(), dense.count_parameters(), dense_mb),
        replace(counts, size_mb=runtime.size_mb(out)),
        timing,
        shipped=runtime.shipped,
        trial=None,
        verified=False,
        timed_shapes=[list(tensor.shape) for tensor in original_inputs(dense.signature, inputs)],
        sparsity=sparsity,
        pretrained=pretrained.kind,
        spec={"ratio": ratio, "cuts": cuts.model_dump(mode="json"), "latency": latency.model_dump(mode="json")},
        warnings=[*model_warnings(cutter), _NOT_REPAIRED, *cutter.warnings, *pretrained.warnings],
    )


def _read_checked(path: Path) -> Network:
    network = read(path)
    check_runs(network)
    return network


def _sample(network: Network) -> tuple[Tensor, ...]:
    return sample_inputs(network.signature, network.signature.least_batch)

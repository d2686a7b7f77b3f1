"""What needs no data, search or server: explaining a model, and one uniform cut."""

from pathlib import Path

from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.archive.samples import sample_inputs
from pruning.archive.smoke_test import check_runs
from pruning.checkpoint import MODEL_FILE, write_checkpoint
from pruning.cutters.unstructured import NO_FASTER, UnstructuredCutter
from pruning.graph.analysis import Analysis, analyse
from pruning.graph.controls import restrict
from pruning.graph.counting import node_macs
from pruning.graph.network import Network
from pruning.graph.proof import prove
from pruning.graph.stepping import sized_for
from pruning.options import CutOptions, LatencyOptions
from search.records import ModelSummary, Report
from search.steps.context import StepContext
from search.steps.prepared_job import least_batch, make_cutter
from search.steps.preparing import proof_warnings
from search.steps.reports import figures, sparsity_of, write_report
from search.steps.stopwatch import SHORT, Stopwatch
from search.steps.summary import model_warnings, summarise, why_nothing_can_be_cut
from search.steps.verifying import time_files

_NOT_REPAIRED = "With no data, the model was neither repaired nor scored: expect a large loss until it is fine-tuned."


def inspect_model(path: Path, cuts: CutOptions) -> ModelSummary:
    network = _read_checked(path)
    inputs = sample_inputs(network.signature, least_batch(network))
    return summarise(restrict(_analyse(network), cuts), cuts, inputs)


def prune_once(path: Path, ratio: float, cuts: CutOptions, latency: LatencyOptions, out: Path) -> Report:
    if not 0 <= ratio < 1:
        remedy = f"Did you mean {ratio / 100:g}?" if 1 < ratio < 100 else "Give one such as 0.3."
        raise InputError("bad_ratio", f"The ratio is the share to remove, from 0 up to 1, but is {ratio:g}.", remedy)
    if cuts.criterion == "reconstruction":
        detail = "The reconstruction criterion needs data, and this command takes none."
        raise InputError("needs_data", detail, "Choose l1, l2 or fpgm, or use `prunery run`.")
    dense, device = _read_checked(path), StepContext().timing_device(latency)
    analysis, warnings = restrict(_analyse(dense), cuts), [_NOT_REPAIRED]
    if cuts.sparsity == "structured":
        proof = prove(analysis, sample_inputs(dense.signature))
        analysis, warnings = proof.analysis, warnings + proof_warnings(proof)
    cutter = make_cutter(analysis, cuts.model_copy(update={"criterion": cuts.criterion or "l2"}))
    if not cutter.dimensions:
        raise InputError("nothing_to_cut", why_nothing_can_be_cut(analysis), "`prunery inspect` lists every lock.")

    widths = cutter.uniform(ratio)
    for dimension in cutter.dimensions:
        cutter.rank(dimension, {})
    cut = cutter.cut(widths)
    if isinstance(cutter, UnstructuredCutter):
        cutter.zero(cut, widths)
        warnings.append(NO_FASTER)
    write_checkpoint(cut, dense, cuts.sparsity, out)

    pruned = read(out / MODEL_FILE)
    sparsity = sparsity_of(dense, pruned) if cuts.sparsity == "unstructured" else None
    stopwatch = Stopwatch(dense, sample_inputs(dense.signature, latency.batch), latency, device)
    sizes = [(node_macs(_analyse(network)).total(), network.count_parameters()) for network in (dense, pruned)]
    report = Report(
        trial=None,
        goal_met=True,
        verified=False,
        metric_name=None,
        timed_shapes=[list(tensor.shape) for tensor in stopwatch.inputs],
        sparsity=sparsity,
        spec={"ratio": ratio, "cuts": cuts.model_dump(mode="json"), "latency": latency.model_dump(mode="json")},
        warnings=[*model_warnings(analysis), *warnings],
        **figures(
            None,
            time_files(dense, stopwatch, out, SHORT),
            sizes[0],
            (sizes[1][0], sizes[1][1] - (sparsity.zeros if sparsity else 0)),
        ),
    )
    write_report(report, out)
    return report


def _read_checked(path: Path) -> Network:
    network = read(path)
    check_runs(network)
    return network


def _analyse(network: Network) -> Analysis:
    return analyse(sized_for(network, sample_inputs(network.signature, least_batch(network))))

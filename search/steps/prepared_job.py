"""A prepared job, opened in a compute process."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from safetensors.numpy import load_file
from torch import Tensor

from pruning.archive.reader import read
from pruning.cutter import Cutter, open_cutter
from pruning.data.dataset import Dataset
from pruning.data.preprocessing import TOKENIZER_FILE
from pruning.graph.network import Network
from pruning.plan import FLOAT, Plan, Scheme
from pruning.ranking.schemes import suitable_schemes
from pruning.repair.calibration import Calibration
from pruning.runtimes.base import Runtime, Source
from pruning.scoring import Model, Rows, Scorer, scorer_for
from pruning.structure.analysis import Analysis
from pruning.tasks.prepared_data import Splits, open_splits
from pruning.training.batches import BatchCache
from pruning.vocabulary.respelling import Respelling
from pruning.vocabulary.table import Table
from pruning.vocabulary.tokens import Vocabulary
from search.records import FILE_VERSION, Preparation
from search.space import Effort
from search.spec import JobSpec
from search.steps.context import StepContext
from search.steps.sample_sizes import divided, on_device
from search.steps.stopwatch import Stopwatch, typical_inputs

DATA_FOLDER, RANKS_FILE = "data", "ranks.safetensors"
INT8_FOLDER, _DENSE_FOLDER = "int8", "dense"
LEAST_RANGE_ROWS = 24
"""Static quantisation clips whatever exceeds the ranges seen on these rows."""
_DEEP = 0.42
"""The share of the MACs below which more calibration rows are worth their time."""
_FEWEST_TOKENS = 8
_vocabulary = lru_cache(maxsize=1)(Vocabulary)


@dataclass
class PreparedJob:
    spec: JobSpec
    context: StepContext
    splits: Splits
    cutter: Cutter
    effort: Effort
    folder: Path
    """Holds what preparing wrote."""
    batch_caches: dict[int, BatchCache] = field(default_factory=dict)
    """Of the fine-tune that is under way, by its first run."""

    @property
    def analysis(self) -> Analysis:
        return self.cutter.analysis

    @property
    def dense(self) -> Network:
        return self.analysis.network

    @property
    def test_rows(self) -> int:
        return len(self.splits.test) if self.splits.test_given else min(len(self.splits.test), self.effort.test)

    @property
    def test_samples(self) -> int:
        """Fewer than `test_rows` where several rows make one, as a query's candidates do."""
        return max(1, round(self.test_rows * self.scorer.dense_score.rows / len(self.scorer.rows)))

    @property
    def builds_every_trial(self) -> bool:
        """Whether only the shipped file can show how accurate or how large a trial is."""
        return self.spec.precision != "float" or self.spec.goal.size_mb is not None

    @cached_property
    def calibration(self) -> Calibration:
        return self._calibration_on(self.effort.calibration)

    @cached_property
    def deep_calibration(self) -> Calibration:
        rows = self.effort.deep_calibration
        return self._calibration_on(rows) if rows > self.effort.calibration else self.calibration

    def calibration_for(self, plan: Plan) -> Calibration:
        macs = self.cutter.costs.count("macs", plan) / max(self.cutter.costs.count("macs", Plan()), 1)
        return self.deep_calibration if macs < _DEEP * plan.image_scale**2 else self.calibration

    def free_calibration(self) -> None:
        """Before a fine-tune, which needs the memory."""
        self.calibration.make_room()
        vars(self).pop("deep_calibration", None)

    def _calibration_on(self, count: int) -> Calibration:
        batches = list(self.rows(self.splits.train, count).batches(self.context.device))
        return Calibration(self.analysis, batches, self.spec.seed)

    @cached_property
    def scorer(self) -> Scorer:
        return self.scorer_on(self.splits.validation, self.effort.validation, as_served=self.may_mix_rows)

    @cached_property
    def schemes(self) -> list[Scheme]:
        """Those beside float that suit the model and the runtime, the usual one first."""
        return [scheme for scheme in suitable_schemes(self.analysis) if scheme in self.runtime.schemes]

    @property
    def may_mix_rows(self) -> bool:
        """Whether it may ship a file in which a row's answer depends on the rows beside it."""
        return self.spec.precision != "float" and any(scheme.mixes_rows for scheme in self.schemes)

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.source(self.dense), self.context.timer(self.spec.latency), self.folder / _DENSE_FOLDER)

    @cached_property
    def runtime(self) -> Runtime:
        return self.context.runtime(self.spec.latency)

    def source(self, network: Network, scheme: Scheme = FLOAT, for_timing: bool = False) -> Source:
        """`for_timing` says that only the speed will count, so a rough calibration will do."""
        calibration = []
        if scheme.needs_calibration:
            count = 2 if for_timing else max(self.effort.calibration // 4, LEAST_RANGE_ROWS)
            calibration = [batch.inputs for batch in self.rows(self.splits.train, count).batches("cpu")]
        if respelling := self.respelling(network.extras.get(TOKENIZER_FILE)):
            calibration = [tuple(respelling.inputs(inputs)) for inputs in calibration]
        return Source(network, self._timed_inputs, self.analysis.ledger.layers, scheme, calibration)

    def dense_source(self, scheme: Scheme, for_timing: bool = False) -> Source:
        return replace(self.source(self.dense, scheme, for_timing), in_float=self.stopwatch.dense_folder())

    @cached_property
    def _timed_inputs(self) -> tuple[Tensor, ...]:
        return self.for_any_vocabulary(
            typical_inputs(self.splits.validation, self.dense.signature.fixed_batch or self.spec.latency.batch)
        )

    def for_any_vocabulary(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """For timing and for shapes, where it does not matter which tokens a row has."""
        layout = self.splits.train.text_layout(self.dense) if self.spec.cuts.trim_vocabulary else None
        return tuple(x % _FEWEST_TOKENS if layout and at == layout.ids else x for at, x in enumerate(inputs))

    def respelling(self, tokenizer: str | None) -> Respelling | None:
        """None for the dense model's own tokenizer."""
        if not self.spec.cuts.trim_vocabulary or tokenizer in (None, dense := self.dense.extras.get(TOKENIZER_FILE)):
            return None
        layout = self.splits.train.text_layout(self.dense)
        assert layout and tokenizer and dense
        width = Table.of(self.dense, list(self.dense.signature.inputs)[layout.ids]).size
        return Respelling(_vocabulary(dense), tokenizer, layout, width)

    def fed_as_dense(self, model: Model, tokenizer: str | Path | None) -> Model:
        """A model that has this tokenizer, or that in this folder, as one that the job's data can be scored on."""
        if isinstance(tokenizer, Path):
            tokenizer = file.read_text("utf-8") if (file := tokenizer / TOKENIZER_FILE).exists() else None
        respelling = self.respelling(tokenizer)
        return respelling.fed_to(model, self.splits.task.predicts_next_token) if respelling else model

    def scorer_on(self, data: Dataset, count: int, as_served: bool = False) -> Scorer:
        """`as_served` scores in batches of the size that is timed."""
        batch, device = self.spec.latency.batch if as_served else None, self.context.device
        return scorer_for(
            self.dense, self.splits.task, self.rows(data, count, is_scored=True), device, self.spec.seed, batch
        )

    def rows(self, data: Dataset, count: int, is_scored: bool = False) -> Rows:
        return Rows.sample(
            data, count, self.effort.scoring_batch, self.dense.signature.fixed_batch, self.spec.seed, is_scored
        )


def sample_of(network: Network, splits: Splits) -> tuple[Tensor, ...]:
    """The typical input that MACs are counted on."""
    return typical_inputs(splits.validation, network.signature.least_batch)


def cutter_for(
    network: Network, splits: Splits, spec: JobSpec, device: str = "cpu", unproven: Mapping[str, str] | None = None
) -> Cutter:
    return open_cutter(network, sample_of(network, splits), spec.cuts, device, unproven, splits.train)


_opened: dict[tuple[Path, str], PreparedJob] = {}


def open_job(spec: JobSpec, model: Path, prepared: Path, preparation: Preparation, context: StepContext) -> PreparedJob:
    """The latest job stays open, with the dense outputs that it has gathered."""
    key = (prepared, context.device)
    if key not in _opened:
        _opened.clear()
        space, splits = preparation.space, open_splits(prepared / DATA_FOLDER)
        cutter = cutter_for(read(model).with_extras(splits.extras), splits, spec, context.device, space.unproven)
        cutter.subject.state.update(load_file(prepared / RANKS_FILE))
        effort = divided(on_device(space.effort, context.device), context.rows_divisor)
        if preparation.file_version < FILE_VERSION:
            # A speed-up is over a dense file that was built in the same way.
            shutil.rmtree(prepared / _DENSE_FOLDER, ignore_errors=True)
        _opened[key] = PreparedJob(spec, context, splits, cutter, effort, prepared)
    job = _opened[key]
    job.spec, job.context = spec, context
    return job


def close_job() -> None:
    _opened.clear()

"""A finished job of any size with invented figures, written straight into the tables."""

import random
import time
from dataclasses import dataclass

from search.model_summary import BranchSummary, GroupSummary, LayerSummary, LockSummary, ModelSummary, TensorSummary
from search.records import Baseline, CurvePoint, Figures, Preparation, Quantisation, Timing
from search.report import Report
from search.spec import Budget, Goal, JobSpec
from search.trials import Precision, Trial
from service.jobs.rows import DETAIL_FIELDS
from service.schemas import JobTrial, TrialResult
from service.settings import Settings
from service.state.backend import open_database
from service.state.tables import JobRow, LogRow, TrialRow, UploadRow, new_id
from tests.service.fake_engine.space import WIDTH, fake_space

DENSE = Figures(metric=92.0, macs=40_000_000, params=270_000, latency_ms=2.0)


@dataclass(frozen=True)
class SyntheticJob:
    name: str
    spec: JobSpec
    preparation: Preparation
    trials: list[JobTrial]
    report: Report

    def store(self, settings: Settings) -> str:
        """Returns the job's id."""
        job_id, now = new_id(), time.time()
        model, dataset = (
            UploadRow(id=new_id(), kind=kind, name=self.name, status="ready", created_at=now, summary=summary)
            for kind, summary in (("model", self.preparation.model.model_dump()), ("dataset", {}))
        )
        job = JobRow(
            id=job_id,
            name=self.name,
            status="succeeded",
            stage="done",
            model=model,
            dataset=dataset,
            spec=self.spec.model_dump(),
            created_at=now,
            elapsed=len(self.trials),
            revision=1,
            trials_started=len(self.trials),
            trials_finished=len(self.trials),
            best=self.report.model_dump(),
            front=[trial.number for trial in self.trials if trial.on_front],
            preparation=self.preparation.model_dump(),
        )
        with open_database(settings) as database, database.write() as db:
            db.add(job)
            db.flush()
            db.add(LogRow(job_id=job_id, revision=1, time=now, text=f"Preparing {self.name}"))
            db.add_all(_row(job_id, trial) for trial in self.trials)
        return job_id


def synthetic_job(name: str = "made up", trials: int = 30, groups: int = 6) -> SyntheticJob:
    """Every layer, group and message carries `name`. Only the first group's ratio moves the metric."""
    spec = JobSpec(goal=Goal(speedup=1.5, max_drop=3), budget=Budget(trials=trials))
    preparation = _preparation(name, groups)
    chance = random.Random(0)
    made = [_trial(number, preparation.model, chance) for number in range(trials)]
    record = float("-inf")
    for trial in sorted(made, key=lambda trial: -trial.speedup):
        trial.on_front, record = trial.metric > record, max(record, trial.metric)
    best = max(made, key=lambda trial: (trial.goal_met, trial.metric))
    report = Report(
        trial=best.number,
        verdict="met" if best.goal_met else "missed",
        goal_met=best.goal_met,
        verified=True,
        metric_name="accuracy",
        dense=DENSE,
        pruned=Figures(metric=best.metric, macs=best.macs, params=best.params, latency_ms=best.latency_ms),
        drop=best.drop,
        speedup=best.speedup,
        speedup_interval=best.timing.speedup_interval,
        spec=spec.model_dump(),
        hardware=preparation.hardware,
        versions={"torch": "2.14.1"},
        warnings=preparation.warnings,
    )
    return SyntheticJob(name, spec, preparation, made, report)


def synthetic_int8_job(name: str = "made up", **goal: float) -> SyntheticJob:
    """For OpenVINO. Trial 0 is float and its latency predicted; the others are rescaled, and int8 but for one layer."""
    job = synthetic_job(name, trials=8)
    spec = JobSpec(goal=goal, precision="auto", latency={"runtime": "openvino"}, cuts={"rescale": True})
    dense = DENSE.model_copy(update={"size_mb": 1.2})
    baselines = {"int8": Baseline(metric=91.5, drop=0.5, speedup=1.25, latency_ms=1.6, size_mb=0.35)}
    first, *others = (layer.name for layer in job.preparation.model.layers)
    quantisation = Quantisation(method="static", reduce_range=False, int8_layers=others, float_layers=[first])
    job.trials[0].timing.predicted = True
    for trial in job.trials[1:]:
        trial.precision, trial.quantisation, trial.scale, trial.size_mb = (
            Precision(method="static"),
            quantisation,
            0.75,
            0.3 / trial.speedup,
        )
    shared = {"dense": dense, "baselines": baselines}
    shipped = {"shipped": "model.xml", "quantisation": quantisation, "scale": 0.75, "spec": spec.model_dump()}
    report = job.report.model_copy(update=shared | shipped)
    report.pruned.size_mb = 0.2
    return SyntheticJob(name, spec, job.preparation.model_copy(update=shared), job.trials, report)


def _preparation(name: str, count: int) -> Preparation:
    names = [f"{name}.{index}" for index in range(count)]
    costs = {"width": WIDTH, "macs": DENSE.macs // count, "params": DENSE.params // count, "time_ms": 2 / count}
    model = ModelSummary(
        inputs=[TensorSummary(name="x", dtype="float32", shape=["batch", 3, 32, 32])],
        outputs=[TensorSummary(name="logits", dtype="float32", shape=["batch", 10])],
        macs=DENSE.macs,
        params=DENSE.params,
        least_macs=DENSE.macs // 50,
        least_params=DENSE.params // 50,
        groups=[GroupSummary(name=each, layers=[each], **costs) for each in names],
        branches=[BranchSummary(name=f"{name}.block", layers=names[-1:], groups=names[-1:], macs=costs["macs"])],
        locks=[LockSummary(layer=names[0], axis="inputs", width=3, reason=f"They are the input of {name}")],
        layers=[LayerSummary(name=each, operator="conv2d", groups={each: WIDTH}, **costs) for each in names],
        unknown_operators=[],
        warnings=[],
    )
    return Preparation(
        model=model,
        task="classification",
        metric_name="accuracy",
        higher_is_better=True,
        dense=DENSE,
        hardware="An imaginary CPU",
        samples={"train": 8000, "validation": 1000, "test": 1000},
        sensitivity={each: 1 / (1 + index) for index, each in enumerate(names)},
        warnings=[f"The figures of {name} are invented."],
        seconds=1,
        space=fake_space(names, DENSE, "latency"),
    )


def _trial(number: int, model: ModelSummary, chance: random.Random) -> JobTrial:
    widths = {group.name: chance.randrange(8, WIDTH + 1) for group in model.groups}
    dropped = model.branches if number % 5 == 4 else []
    widths |= {group: 0 for branch in dropped for group in branch.groups}
    ratios = {group: 1 - width / WIDTH for group, width in widths.items()}
    first = ratios[model.groups[0].name]
    is_tuned, speedup = chance.random() < 3 / 11, 1.2 + first + 0.3 * chance.random()
    drop = 8 * first**2 + chance.random()
    figures = {"fine_tuned": is_tuned, "metric": 92 - drop, "drop": drop, "speedup": speedup}
    figures["goal_met"] = speedup >= 1.5 and drop <= 3
    timing = Timing(
        latency_ms=2 / speedup,
        latency_interval=(1.98 / speedup, 2.02 / speedup),
        dense_latency_ms=2,
        speedup=speedup,
        speedup_interval=(0.99 * speedup, 1.01 * speedup),
        hardware="An imaginary CPU",
    )
    return JobTrial(
        **figures,
        number=number,
        status="succeeded",
        origin="optuna" if number else "uniform",
        ratios=ratios,
        widths=widths,
        dropped=[branch.name for branch in dropped],
        run=number,
        divergence=drop / 10,
        macs=round(DENSE.macs / speedup**1.3),
        params=round(DENSE.params / speedup**1.1),
        latency_ms=timing.latency_ms,
        timing=timing,
        curve=[CurvePoint(step=step, seconds=step, loss=1 / (1 + step)) for step in range(10 * is_tuned)],
        seconds=1,
        on_front=False,
        finished_at=None,
        elapsed_seconds=number + 1,
        lock_wait_seconds=0,
        files=[],
        results=[
            TrialResult(**figures | {"fine_tuned": each}, elapsed_seconds=number + 1) for each in range(is_tuned + 1)
        ],
    )


def _row(job_id: str, trial: JobTrial) -> TrialRow:
    return TrialRow(
        job_id=job_id,
        number=trial.number,
        revision=1,
        elapsed=trial.elapsed_seconds,
        lock_wait=0,
        figures=trial.model_dump(include={*Trial.model_fields, "results"} - DETAIL_FIELDS),
        detail=trial.model_dump(include=DETAIL_FIELDS),
    )

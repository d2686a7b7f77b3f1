"""Which workers are there, and which of them can run what."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session, object_session

from pruning.cards import MODEST_CARD, Card, Cards
from service.state.database import full_disk_notice, now
from service.state.devices import waiting_for_device
from service.state.tables import JobRow, WorkerRow


@dataclass(frozen=True)
class Needs:
    """What a task asks of a worker."""

    device: str | None = None
    """`cpu`, `cuda`, or part of the name of the worker's hardware."""
    latency_device: str | None = None
    latency_hardware: str | None = None
    runtime: str | None = None
    owner: str | None = None
    """The private server whose workers may take it, beside those that serve everyone."""
    timer: str | None = None
    """The device that must be connected."""

    def met_by(self, worker: WorkerRow) -> bool:
        return self.is_open_to(worker) and self.has_runtime(worker) and self.has_hardware(worker)

    def is_open_to(self, worker: WorkerRow) -> bool:
        return worker.owner in (None, self.owner)

    def has_runtime(self, worker: WorkerRow) -> bool:
        return self.runtime is None or self.runtime in worker.usable_runtimes

    def has_hardware(self, worker: WorkerRow) -> bool:
        kind = device_kind(worker.device)
        wanted = (self.device or kind).lower()
        if not (wanted == kind if wanted in ("cpu", "cuda") else wanted in worker.hardware[kind].lower()):
            return False
        if self.latency_device is None:
            return True
        hardware = worker.hardware.get(self.latency_device)
        return hardware is not None and self.latency_hardware in (None, hardware)

    @property
    def wants_gpu(self) -> bool:
        """Hardware that is asked for by name is taken for a GPU, unless the job was timed on a CPU of that name."""
        device = (self.device or "cpu").lower()
        return self.latency_device == "cuda" or (
            device != "cpu" and device not in (self.latency_hardware or "").lower()
        )

    def __str__(self) -> str:
        worker = f"a worker whose device is {self.device}" if self.device else "a worker"
        timer = self.latency_hardware or ("a CUDA device" if self.latency_device == "cuda" else None)
        return f"{worker} that can measure latency on {timer}" if timer else worker


def device_kind(device: str) -> str:
    return device.partition(":")[0]


def needs_of(job: JobRow, timed: bool) -> Needs:
    """An untimed run needs the runtime too, since it builds and scores an int8 file."""
    latency = job.spec["latency"]
    if timed and job.timer:
        return Needs(job.device, runtime=latency["runtime"], owner=job.owner, timer=job.timer)
    if timed:
        return Needs(job.timed_on or job.device, latency["device"], job.hardware, latency["runtime"], job.owner)
    return Needs(job.device, runtime=latency["runtime"], owner=job.owner)


def live_workers(db: Session) -> Sequence[WorkerRow]:
    """Oldest first."""
    return db.scalars(select(WorkerRow).where(WorkerRow.lost_at > now(db)).order_by(WorkerRow.id)).all()


def slots_for(job: JobRow, workers: Sequence[WorkerRow]) -> int:
    timed, untimed = needs_of(job, timed=True), needs_of(job, timed=False)
    return max(1, sum(timed.met_by(worker) or untimed.met_by(worker) for worker in workers))


def cards_for(job: JobRow, workers: Sequence[WorkerRow]) -> Cards:
    """Those of the workers that may train and time for this job."""

    def cards(needs: Needs) -> list[Card | None]:
        found = [worker.hardware.get("card") for worker in workers if needs.met_by(worker)]
        if not found and needs.device == "cuda":
            return [MODEST_CARD]
        return [Card.model_validate(card) if card else None for card in found]

    return Cards(training=cards(needs_of(job, timed=False)), timing=cards(needs_of(job, timed=True)))


def waiting_for(job: JobRow, workers: Sequence[WorkerRow]) -> str | None:
    if (db := object_session(job)) and (notice := waiting_for_device(db, job)):
        return notice
    if db and (notice := full_disk_notice(db)):
        return f"{notice} The job goes on once there is room: delete old jobs, or free space in another way."
    for timed in (True, False) if job.spec["fine_tune"] else (True,):
        needs = needs_of(job, timed)
        if any(map(needs.met_by, workers)):
            continue
        if lacking := next(filter(needs.has_hardware, filter(needs.is_open_to, workers)), None):
            remedy = lacking.runtimes[job.spec["latency"]["runtime"]]
            return (
                f"Waiting for a worker that has the runtime {needs.runtime}, which the one on {lacking.host} lacks. "
                f"{remedy} Then start the worker again."
            )
        if (
            timed
            and job.timed_on
            and job.hardware is None
            and job.timed_on.lower() not in ("cpu", "cuda")
            and not job.timer
        ):
            connect = f"`python timer.py URL --name {shlex.quote(job.timed_on)}`"
            return f"Waiting for a device named {job.timed_on}, or {needs}. On the device, run {connect}."
        return f"Waiting for {needs}. Start one with `prunery worker{' --device cuda' * needs.wants_gpu}`."
    return None


def waiting_for_turn(job: JobRow, workers: Sequence[WorkerRow], running: Mapping[str, str]) -> str | None:
    """`running` is the job that each busy worker serves."""
    fitting = [worker for worker in workers if any(needs_of(job, timed).met_by(worker) for timed in (True, False))]
    if job.id in running.values() or not all(worker.id in running for worker in fitting):
        return None
    return "Waiting for its turn: every worker that could serve it is busy with another job."

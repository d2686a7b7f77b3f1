"""Telling whether a job's `timed_on` names a device, and whether that can time it."""

from sqlalchemy.orm import Session

from search.spec import JobSpec
from service.refusals import Refusal
from service.state.tables import DeviceRow


def on_its_timer(db: Session, timed_on: str | None, spec: JobSpec) -> tuple[str | None, JobSpec]:
    """The device's name, or None where workers time. A spec that names no runtime gets the device's."""
    if timed_on is None or (device := db.get(DeviceRow, timed_on)) is None:
        return None, spec
    latency = spec.latency
    if "runtime" not in latency.model_fields_set:
        latency = latency.model_copy(update={"runtime": device.runtimes[0]})
    if latency.runtime not in device.runtimes:
        detail = f"The device {device.name} has {' and '.join(device.runtimes)}, and not {latency.runtime}."
        remedy = "Choose a runtime that it has. A timer can use onnxruntime, openvino and executorch, once installed."
        raise Refusal(422, "runtime_missing", detail, remedy, "latency.runtime")
    if latency.device != "cpu":
        detail = f"The device {device.name} times on its CPU."
        raise Refusal(422, "no_cuda", detail, "Leave out the latency's device.", "latency.device")
    return device.name, JobSpec.checked(**dict(spec) | {"latency": latency})

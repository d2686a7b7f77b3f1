"""Adding and deleting models and datasets."""

from pathlib import Path

from sqlalchemy import ColumnElement, delete, or_, select
from sqlalchemy.orm import Session

from service.records import File
from service.refusals import Refusal, not_found
from service.state.backend import Backend
from service.state.database import now
from service.state.files import release_files, set_owner
from service.state.fleet import Needs
from service.state.tables import JobRow, UploadKind, UploadRow, new_id


def add_file(backend: Backend, kind: UploadKind, path: Path, file: File) -> str:
    reserved = backend.files.reserve([file])
    backend.store.put(path, file.sha256)
    with backend.database.write() as db:
        same = select(UploadRow.summary).filter_by(kind=kind, status="ready", name=file.name, sha256=file.sha256)
        upload = UploadRow(kind=kind, name=file.name, size=file.size, sha256=file.sha256)
        upload.summary = db.scalar(same.order_by(UploadRow.id.desc()).limit(1))
        _add(backend, db, upload)
        set_owner(db, reserved, upload.id)
    return upload.id


def add_hub_model(backend: Backend, name: str) -> str:
    if not backend.settings.hub_names:
        detail = "This server does not download models by name."
        raise Refusal(403, "hub_names_off", detail, "Export the model yourself, and upload the .pt2 file.", "name")
    with backend.database.write() as db:
        return _add(backend, db, UploadRow(kind="model", name=name)).id


def delete_upload(backend: Backend, kind: UploadKind, upload_id: str) -> None:
    with backend.database.write() as db:
        upload = db.get(UploadRow, upload_id, with_for_update=True) if upload_id.isalnum() else None
        if upload is None or upload.kind != kind:
            raise not_found(kind, upload_id)
        if job_id := db.scalar(select(JobRow.id).where(uses_upload(upload_id)).limit(1)):
            raise Refusal(409, "in_use", f"The job {job_id} uses this {kind}.", "Delete the jobs that use it first.")
        release_files(db, [upload_id])
        db.execute(delete(UploadRow).where(UploadRow.id == upload_id))


def uses_upload(upload_id: str) -> ColumnElement[bool]:
    columns = (JobRow.model_id, JobRow.dataset_id, JobRow.validation_id, JobRow.test_id)
    return or_(*(column == upload_id for column in columns))


def _add(backend: Backend, db: Session, upload: UploadRow) -> UploadRow:
    """One that has the summary of an equal file is not read again."""
    upload.id, upload.status, upload.created_at = new_id(), "ready" if upload.summary else "analysing", now(db)
    db.add(upload)
    db.flush()
    if not upload.summary:
        backend.queues.add_task(db, "analyse", Needs(owner=backend.owner), upload_id=upload.id)
    return upload

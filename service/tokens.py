"""Tokens and dashboard logins. Both are 256 random bits, so a plain SHA-256 is enough to store them by."""

import hashlib
import secrets
from datetime import datetime

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from prunery.errors import InputError
from search.record import Record
from service.schemas import DeviceName, Name
from service.settings import Settings
from service.state.backend import open_database
from service.state.database import advisory_lock, now
from service.state.tables import LoginRow, TokenRow

LOGIN_SECONDS = 14 * 24 * 3600


class Token(Record):
    name: str
    read_only: bool
    timer: bool
    created_at: datetime


def create_token(settings: Settings, name: str, read_only: bool = False, timer: bool = False) -> str:
    """Returns the secret, which cannot be seen again."""
    if read_only and timer:
        raise InputError("invalid_spec", "A timer's token cannot be read-only.", "Give --timer or --read-only.")
    try:
        TypeAdapter(DeviceName if timer else Name).validate_python(name)
    except ValidationError:
        remedy = "Use the device's name, such as pi-5." if timer else "Use 1 to 200 printable characters."
        raise InputError("bad_name", f"{name!r} cannot name a token.", remedy) from None
    secret = f"prunery_{secrets.token_urlsafe(32)}"
    with open_database(settings) as database, database.even_if_full(), database.write() as db:
        advisory_lock(db, "tokens")
        if db.get(TokenRow, name):
            raise InputError("name_taken", f"There is already a token {name!r}.", "Revoke it, or use another name.")
        db.add(TokenRow(name=name, sha256=digest(secret), read_only=read_only, timer=timer, created_at=now(db)))
    return secret


def list_tokens(settings: Settings) -> list[Token]:
    with open_database(settings) as database, database.read() as db:
        rows = db.scalars(select(TokenRow).order_by(TokenRow.created_at))
        return [Token.model_validate(row, from_attributes=True) for row in rows]


def revoke_token(settings: Settings, name: str) -> None:
    """Its logins and its open event streams end with it."""
    with open_database(settings) as database, database.even_if_full(), database.write() as db:
        if db.scalar(delete(TokenRow).where(TokenRow.name == name).returning(TokenRow.name)) is None:
            raise InputError("not_found", f"There is no token {name!r}.", "See `prunery token list`.")


def token_by_secret(db: Session, secret: str) -> TokenRow | None:
    return db.scalar(select(TokenRow).where(TokenRow.sha256 == digest(secret)))


def token_by_login(db: Session, login: str) -> TokenRow | None:
    query = select(TokenRow).join(LoginRow).where(LoginRow.sha256 == digest(login), LoginRow.expires_at > now(db))
    return db.scalar(query)


def start_login(db: Session, token: TokenRow) -> str:
    login = secrets.token_urlsafe(32)
    db.execute(delete(LoginRow).where(LoginRow.expires_at < now(db)))
    db.add(LoginRow(sha256=digest(login), token_name=token.name, expires_at=now(db) + LOGIN_SECONDS))
    return login


def end_login(db: Session, login: str) -> None:
    db.execute(delete(LoginRow).where(LoginRow.sha256 == digest(login)))


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()

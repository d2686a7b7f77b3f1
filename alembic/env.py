"""Runs the migrations on the connection that the service hands over.

To draft a new one, change the tables and run `python -m tests.service.snapshots migration TITLE`.
"""

from typing import Any

from alembic import context
from sqlalchemy import Connection

from service.state.tables import JsonText, Row


def is_ours(name: str | None, kind: str, parents: Any) -> bool:
    """On SQLite, the tables of DBOS lie beside ours without a prefix."""
    return kind != "table" or name in Row.metadata.tables


def render(kind: str, item: Any, _: Any) -> Any:
    """A migration must not import the application, which will change."""
    return "sa.Text()" if isinstance(item, JsonText) else False


def migrate(connection: Connection) -> None:
    context.configure(
        connection, target_metadata=Row.metadata, include_name=is_ours, render_item=render, render_as_batch=True
    )
    with context.begin_transaction():
        context.run_migrations()


migrate(context.config.attributes["connection"])

"""SQuAD's JSON, as a table with a row for each question."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.tables.cells import Table
from pruning.data.text.lines import encoding_of, lines_of, read_text

_MAX_BYTES = 256 * 2**20
_OPENING_LINES = 50


def is_squad(files: Files, name: str) -> bool:
    if not (encoding := encoding_of(files, name)):
        return False
    opening = "".join(islice(lines_of(files, name, encoding, whole=False), _OPENING_LINES)).lstrip()
    has_keys = re.search(r'"data"\s*:\s*\[', opening) and ('"paragraphs"' in opening or '"context"' in opening)
    return opening.startswith("{") and bool(has_keys)


def read_squad(files: Files, name: str) -> Table:
    title = files.title_of(name)
    try:
        questions = list(_questions(json.loads(read_text(files, name, _MAX_BYTES))["data"]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        detail = f"{title} is not a valid SQuAD file: {type(error).__name__}: {str(error)[:200]}."
        raise InputError("data_unreadable", detail, "It needs data, paragraphs, context and qas.") from error
    rows = [(f"question {number} of {title}", cells) for number, cells in enumerate(questions, 1)]
    return Table(title, ["question", "context", "answers"], lambda: iter(rows))


def _questions(articles: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Hugging Face's examples flatten the file, so that an article is one question."""
    for article in articles:
        for paragraph in article.get("paragraphs", [article]):
            for asked in paragraph.get("qas", [paragraph]):
                yield asked["question"], paragraph["context"], asked.get("answers")

"""A result as text for a terminal, and as HTML for a notebook."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from prunery._progress import printable
from prunery._verdicts import verdict_text

if TYPE_CHECKING:
    from prunery._results import Result

_PARTS_SHOWN = 5


def as_text(result: Result) -> str:
    rows = _rows(result)
    first, second, third = (max(map(len, column)) for column in zip(*rows, strict=True))
    table = [f"  {name:<{first}}  {dense:>{second}}  {pruned:>{third}}" for name, dense, pruned in rows]
    return printable("\n".join([_headline(result), *table, *(f"  Warning: {line}" for line in result.warnings)]))


def as_html(result: Result) -> str:
    head, *body = _rows(result)
    rows = [_cells("th", head), *(_cells("td", row) for row in body)]
    warnings = "".join(f"<li>{escape(line)}</li>" for line in result.warnings)
    return f"<p>{escape(_headline(result))}</p><table>{''.join(rows)}</table><ul>{warnings}</ul>"


def _cells(tag: str, row: tuple[str, ...]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in row)}</tr>"


def _headline(result: Result) -> str:
    said = verdict_text(result)
    facts = [f"{result.speedup:.2f}x", "" if result.verified else "not verified", said and f"goal {said}"]
    return f"Result: {', '.join(filter(None, facts))}. Ship {result.folder / result.shipped}"


def _rows(result: Result) -> list[tuple[str, str, str]]:
    dense, pruned = result.dense, result.pruned
    figures = [
        (result.metric_name or "metric", dense.metric, pruned.metric, ".4g"),
        ("latency (ms)", dense.latency_ms, pruned.latency_ms, ".4g"),
        ("MACs", dense.macs, pruned.macs, ","),
        ("parameters", dense.params, pruned.params, ","),
        ("size (MB)", dense.size_mb, pruned.size_mb, ".4g"),
    ]
    for part in [part for part in result.parts if part.harmed][:_PARTS_SHOWN] or result.parts[:1]:
        name = f"{'harmed' if part.harmed else 'worst part'}: {part.name}, {part.metric_name}"
        figures.append((name, part.dense, part.pruned, ".4g"))
    known = [(name, f"{a:{form}}", f"{b:{form}}") for name, a, b, form in figures if a is not None and b is not None]
    return [("", "dense", "pruned"), *known]

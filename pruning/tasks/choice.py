"""The line that tells the user which task, output and labels were chosen."""

from pruning.data.source import LabelKind, listed
from pruning.tasks.base import Evidence, Task

_LABELS: dict[LabelKind, str] = {
    "values": "numbers",
    "text": "texts",
    "masks": "masks",
    "boxes": "boxes",
    "images": "target images",
    "pairs": "a score for each pair of texts",
    "ranks": "each candidate's relevance",
    "tags": "tags",
    "answers": "answers",
}


def describe_choice(task: Task, evidence: Evidence, own_metric: str | None) -> str:
    line, output = f"Task: {task.name}, scored by {own_metric or task.metric_name}", getattr(task, "output", None)
    if len(evidence.outputs) > 1 and isinstance(output, int):
        line += f" on the output {list(evidence.outputs)[output]!r}"
    if not evidence.labels or evidence.options.ignores_labels or task.name == "ranking-agreement":
        return line
    labels = evidence.labels["validation"]
    if labels.names is None:
        return f"{line}; the labels are {_LABELS[labels.kind]}"
    kind = "classes" if labels.kind == "values" else _LABELS[labels.kind]
    return f"{line}; the labels are {kind} named {listed(sorted(labels.names))}"

"""Invented parts and changed rows."""

from search.report import ChangedRow, Changes, Part

PICTURE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAIAQAAAADsdIMmAAAAGElEQVR4nGNgYKhjYGJiYmJhYmDiYGAAAAcKAJcWmzveAAAAAElFTkSuQmCC"
)
"""8 by 8 pixels."""


def fake_parts(harmed=(), others=12):
    """Worst first, by a class whose three samples prove nothing."""

    def part(name, drop, margin, samples):
        figures = {"dense": 92, "pruned": 92 - drop, "drop": drop, "drop_interval": (drop - margin, drop + margin)}
        return Part(name=name, kind="class", metric_name="recall", harmed=name in harmed, samples=samples, **figures)

    return [
        part("class rare", 33, 60, 3),
        *(part(name, 27, 8, 312) for name in harmed),
        *(part(f"class {10 + index}", 3 / (1 + index), 4, 500) for index in range(others)),
    ]


def fake_changes(text="a fine film, if you like that kind of thing"):
    rows = [
        ChangedRow(row=4, input=text, label="positive", dense="positive", pruned="negative"),
        ChangedRow(row=1093, picture=PICTURE, label="7", dense="7", pruned="1"),
    ]
    return Changes(count=41, examples=rows)

"""Matching the labels in the data to the model's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from difflib import get_close_matches

import numpy as np

from prunery.errors import InputError
from pruning.data.source import NO_LABEL, Role, listed
from pruning.tasks.base import Evidence

ANY_CLASS = 2**24
"""The class count assumed for a model whose outputs do not reveal it."""
_GIVE_MAP = (
    'Give label_map with the class number of each, such as {"cat": 0, "dog": 1}. '
    "If they are not labels, set the task to agreement."
)


def match_names(evidence: Evidence, classes: int, used: set[str] | None = None) -> dict[str, int]:
    """Map names to classes by label_map, else the model's names, else numeric value, else sorted order.

    Where the data lists more names than it uses, only the `used` ones have to match.
    """
    given, model = evidence.options.label_map, evidence.preprocessing
    names = sorted({name for labels in evidence.labels.values() for name in labels.names or ()})
    known = _known_names(model.labels, model.label_ids)
    known |= {_plain(name): {number} for name, number in given.items()}
    matched = {name: min(found) for name in names if len(found := known.get(_plain(name), set())) == 1} | given
    left = [name for name in names if name not in matched and (used is None or name in used)]
    if not left:
        return matched
    if all(re.fullmatch(r"[0-9]{1,9}", name) for name in names) and not given:
        if sorted(names, key=int) != names and len(names) == classes and not model.labels:
            evidence.warn(
                "Labels were read as class numbers. torchvision's ImageFolder puts 10 before 2 instead: "
                "if the model was trained with it, give label_map."
            )
        return {name: int(name) for name in names}
    if given or model.labels:
        raise _unknown_names(left, known, bool(given))
    own = {
        name: number
        for labels in evidence.labels.values()
        for name, number in zip(labels.names or (), labels.numbers or (), strict=False)
    }
    if len(own) == len(names) and max(own.values()) < classes:
        return own
    spellings = {_plain(name): name for name in reversed(names)}
    if len(spellings) != classes:
        detail = (
            f"The data names {len(spellings)} classes ({listed(names)}), but the model has {classes} and carries no "
            "names, so there is no telling which is which."
        )
        raise InputError("label_names", detail, _GIVE_MAP)
    ordered = sorted(spellings.values(), key=own.__getitem__ if len(own) == len(names) else str)
    evidence.warn(
        f"The model carries no class names, so the data's were numbered in sorted order: {listed(ordered)}. "
        "If the model was trained with another order, give label_map."
    )
    numbers = {_plain(name): number for number, name in enumerate(ordered)}
    return {name: numbers[_plain(name)] for name in names}


def class_numbers(values: np.ndarray, names: list[str] | None, mapping: dict[str, int]) -> np.ndarray:
    """Saved labels as the model's class numbers. Negative values pass through."""
    values = values.astype(np.int64)
    if names is None and not any(key.lstrip("-").isdigit() for key in mapping):
        return values
    distinct, places = np.unique(values, return_inverse=True)
    if names is None:
        numbers = [mapping.get(str(value), value) for value in distinct.tolist()]
    else:
        numbers = [mapping[names[value]] if value >= 0 else NO_LABEL for value in distinct.tolist()]
    return np.array(numbers, np.int64)[places].reshape(values.shape)


def classes_in_use(
    evidence: Evidence, classes: int, read: Callable[[np.ndarray, list[str] | None], np.ndarray]
) -> list[int] | None:
    """Check every label's range and warn of absent classes. Returns those to restrict the model to, if asked."""
    present: dict[Role, set[int]] = {}
    for role, labels in evidence.labels.items():
        present[role] = set()
        for chunk in labels.chunks():
            present[role].update(np.unique(read(chunk, labels.names)).tolist())
        if wrong := sorted(number for number in present[role] if not 0 <= number < classes):
            shifted = min(present[role]) == 1 and wrong == [classes]
            raise InputError(
                "label_range",
                f"{labels.title} has labels out of range, such as {wrong[-1]}: "
                f"the model has {classes} classes, 0 to {classes - 1}.",
                "The labels seem to count from 1: subtract 1, or give label_map."
                if shifted
                else "Correct or remove those samples, or give label_map.",
            )
    everywhere = sorted(set.union(*present.values()))
    restrict = evidence.options.classes == "present" and len(everywhere) < classes
    if restrict and len(everywhere) < 2 and evidence.labels["validation"].kind != "boxes":
        detail = "The data has one class only, so a model restricted to the classes present is always right."
        raise InputError("data_too_small", detail, "Give data of several classes, or set classes to all.")
    if len(everywhere) < classes < ANY_CLASS:
        evidence.warn(
            f"The data covers {len(everywhere):,} of the model's {classes:,} classes. The others are unprotected: "
            "pruning may harm them unseen."
            + ("" if restrict else " Set classes to present to score only among those in the data.")
        )
    return everywhere if restrict else None


def is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "iub" or bool(((values == np.round(values)) & (np.abs(values) < 2**31)).all())


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _known_names(labels: list[str], ids: list[str]) -> dict[str, set[int]]:
    """The classes that each name may mean. A full name or id takes precedence over a synonym."""
    whole: dict[str, set[int]] = defaultdict(set)
    synonyms: dict[str, set[int]] = defaultdict(set)
    for number, name in (*enumerate(labels), *enumerate(ids)):
        whole[_plain(name)].add(number)
        for synonym in name.split(","):
            synonyms[_plain(synonym)].add(number)
    return {**synonyms, **whole}


def _unknown_names(left: list[str], known: dict[str, set[int]], mapped: bool) -> InputError:
    first = _plain(left[0])
    if first in known:
        hint = f"{left[0]!r} could be class {' or '.join(map(str, sorted(known[first])[:5]))}."
    elif near := get_close_matches(first[:100], known, n=1):
        hint = f"The nearest to {left[0][:80]!r} is {near[0]!r}."
    else:
        hint = f"The known names are {listed(known)}."
    where = "label_map or the model's class names" if mapped else "the model's class names"
    return InputError("label_names", f"The labels {listed(left)} do not match {where}. {hint}", _GIVE_MAP)

"""Which of a table's columns are inputs, and which holds the labels."""

import re
from collections import defaultdict
from difflib import get_close_matches

from prunery.errors import InputError
from pruning.data.outputs import span_outputs
from pruning.data.source import DecodeContext, listed
from pruning.data.tables.cells import Table, as_number, is_number, normalise_name

LABEL_NAMES = ("label", "labels", "target", "class", "y", "goldlabel", "category", "sentiment", "score", "rating")
_NEVER_FEATURES = ("label", "labels", "target", "goldlabel")
_PAIRS = "sentence1 sentence2,question1 question2,text1 text2,texta textb,premise hypothesis,question sentence"
_PAIRS += ",question context,question passage,query passage"
TEXT_NAMES = [
    names.split() for names in f"{_PAIRS},text,sentence,review,content,comment,tweet,message,document".split(",")
]
TEXT_WORDS = {name for names in TEXT_NAMES for name in names}
USUAL_NAMES = {*LABEL_NAMES, *TEXT_WORDS}
_ROW_NUMBER = re.compile(r"id|idx|index|row|unnamed\d*|indexlevel\d*|")
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?([-/.])\d\d?\1\d\d")
_LEAST_TELLING = 10
"""In fewer rows, labels may all differ by chance, as ids and texts do."""
_MOST_WORDS = 8
"""A class's name has no more, on average."""


class Columns:
    """Columns are given by their index."""

    def __init__(self, table: Table, context: DecodeContext) -> None:
        self._table, self._context = table, context
        if next(table.rows(), None) is None:
            raise InputError("data_empty", f"{table.title} has no rows.", "Save it with one sample in each row.")
        self.samples = table.samples()
        self.names = [normalise_name(name) for name in table.columns]
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(self.names):
            self._places[name].append(place)

    def named(self, name: str) -> int:
        columns, places = self._table.columns, self._places[normalise_name(name)]
        places = [place for place in places if columns[place] == name] or places
        if len(places) > 1:
            detail = f"{self._table.title} has {len(places)} columns named {name!r}."
            raise InputError("data_fields", detail, "Rename them.")
        if not places:
            near = get_close_matches(name, columns, n=1)
            remedy = f"Did you mean {near[0]!r}?" if near else f"Its columns are {listed(columns, 20)}."
            raise InputError("data_fields", f"{self._table.title} has no column {name!r}.", remedy)
        return places[0]

    def besides(self, *taken: int | None) -> list[int]:
        """The other columns, without row numbers and empty ones."""
        filled = {
            place for place, name in enumerate(self.names) if self.samples[place] and not _ROW_NUMBER.fullmatch(name)
        }
        return sorted(filled - set(taken))

    def listed(self, places: list[int]) -> str:
        return listed([self._table.columns[place] for place in places], 8)

    def announce(self, inputs: list[int], label: int | None) -> None:
        labels = "no labels" if label is None else f"labels {self.listed([label])}"
        self._context.say(f"{self._table.title}: input {self.listed(inputs)}; {labels}")

    def named_label(self, inputs: list[int]) -> int | None:
        if self._context.options.label_column:
            return self.named(self._context.options.label_column)
        return next((self.named(name) for name in LABEL_NAMES if set(self._places[name]) - set(inputs)), None)

    def texts(self, label: int | None, most: int = 1) -> list[int]:
        free = self.besides(label)
        for wanted in filter({self.names[place] for place in free}.issuperset, TEXT_NAMES):
            return [self.named(name) for name in wanted]
        words = {place: [cell for cell in self.samples[place] if isinstance(cell, str)] for place in free}
        lengths = {place: sum(len(cell) for cell in words[place] if not is_number(cell)) for place in free}
        lengths |= {place: 0 for place in free if self._context.are_classes(words[place])}
        half = max(lengths.values(), default=0) / 2
        if not 1 <= len(longest := [place for place in free if lengths[place] > half]) <= most:
            detail = f"The model takes text, and there is no telling which column of {self._table.title} holds it."
            raise InputError(
                "data_fields", detail, f"Set input_columns to one or two of {listed(self._table.columns, 20)}."
            )
        return longest

    def features(self, label: int | None) -> list[int]:
        """All but the label. Among features, a `score` or `y` that is not the last column may be one of them."""
        free = self.besides(label)
        if label is not None and not self._context.options.label_column and label < max(free, default=0):
            leads = self.names[label] in ("class", "y") or len(set(map(str, self.samples[free[-1]]))) > 2
            if self.names[label] not in _NEVER_FEATURES and (label > free[0] or not leads):
                detail = f"The labels of {self._table.title} could be in any of {self.listed([label, free[-1]])}."
                raise InputError("data_ambiguous", detail, "Set label_column, or list the features in input_columns.")
        return free

    def leftover_label(self, inputs: list[int]) -> int | None:
        """The only other column, unless it holds ids or text. Of several, those that could be labels stop the job."""
        context, title, left = self._context, self._table.title, self.besides(*inputs)
        if context.options.ignores_labels or not left:
            return None
        likely = list(filter(self._could_be_labels, left))
        if len(left) == 1 and (likely or len(self.samples[left[0]]) < _LEAST_TELLING):
            context.warn(f"The column {self.listed(left)} of {title} was taken for the labels.")
            return left[0]
        context.warn(f"{title} was read without labels. If one of {self.listed(left)} holds them, set label_column.")
        if likely := [place for place in likely if len(set(map(str, self.samples[place]))) > 1]:
            detail = f"{title} seems to have labels in {self.listed(likely)}."
            context.unread(detail, "Set label_column (--label-column).")
        return None

    def _could_be_labels(self, place: int) -> bool:
        """Anything but ids, dates, free text and records."""
        cells, context = self.samples[place], self._context
        texts = [str(cell).strip() for cell in cells]
        # The labels of a model that points at a span are free text.
        if context.are_classes(texts) or isinstance(cells[0], list) or span_outputs(context.output_shapes):
            return True
        if isinstance(cells[0], dict | bytes) or all(map(_DATE.match, texts)):
            return False
        all_differ = len(set(texts)) > 0.95 * len(texts)
        numbers = [number for number in map(as_number, cells) if number is not None]
        if 2 * len(numbers) <= len(cells):
            return not all_differ and sum(len(text.split()) for text in texts) <= _MOST_WORDS * len(texts)
        if not all_differ or any(number % 1 for number in numbers):
            return True
        # Whole numbers that all differ are ids, except as prices or counts for a model that predicts one number.
        counts_rows = max(numbers) - min(numbers) == len(numbers) - 1
        return context.class_count == 1 and not counts_rows and not self.names[place].endswith("id")

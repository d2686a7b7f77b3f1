"""Images that a table labels: by file name beside the pictures, or encoded in a column as Hugging Face stores them."""

import io
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import PurePosixPath
from typing import IO, Any

from prunery.errors import InputError
from pruning.data.files import Files
from pruning.data.images.folders import PathInfo
from pruning.data.images.pairs import ImagePairs, side_of
from pruning.data.images.source import ImageSource
from pruning.data.multi_hot import with_multi_hot
from pruning.data.outputs import image_axis
from pruning.data.source import DecodeContext, Decoded, Role, Source, SourcesBySplit, listed, role_of_file
from pruning.data.tables.cells import SAMPLE_ROWS, Numbers, Row, Table, is_number
from pruning.data.tables.columns import Columns
from pruning.data.tables.labels import read_labels
from pruning.data.tables.opening import BY_SUFFIX, joined

_MAX_TABLES = 20
_BOX_COLUMNS = {"xmin", "x1", "bbox", "boxes", "objects", "encodedpixels"}
_GIVE_BOXES = "Give boxes as YOLO, COCO or Pascal VOC files, and masks as images."


def listed_in_tables(
    files: Files, images: dict[str, PathInfo], kind: Callable[..., Source] | None = None
) -> SourcesBySplit:
    """A table's name gives the split, else the folders of its images. Images that no table lists are not used.

    `kind` takes the fields of `ListedImages`, for files of another medium.
    """
    index, groups = ImageIndex(images), defaultdict[Role | None, list[Table]](list)
    for name in files.with_suffix(".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")[:_MAX_TABLES]:
        # A competition's sample submission lists the test images with made-up labels.
        if "submission" not in name.lower() and (table := _table_of_images(files, name, index)):
            groups[role_of_file(name)].append(table)
    sources: SourcesBySplit = {}
    for role, tables in groups.items():
        table, column = joined(tables), index.column_in(tables[0]) or 0
        parts: dict[Role | None, list[Row]] = defaultdict(list)
        for row in table.rows():
            found = index.candidates(row[1][column])
            parts[role or (images[found[0]].role if found else next(iter(parts), None))].append(row)
        for split, rows in parts.items():
            title = f"{table.title} ({split})" if split != role else table.title
            part = replace(table, title=title, rows=partial(iter, rows))
            if any(index.candidates(cells[column]) for _, cells in rows):
                find = partial(index.candidates, role=role)
                sources.setdefault(split, (kind or ListedImages)(files, part, column, find))
    return sources


def _table_of_images(files: Files, name: str, index: "ImageIndex") -> Table | None:
    try:
        table = BY_SUFFIX[name.lower().rpartition(".")[2]](files, name)
        return table if len(table.columns) > 1 and index.column_in(table) is not None else None
    except InputError:
        # A broken table that is not about the images does no harm.
        with files.open(name) as stream:
            words = re.findall(r"[\w.-]+", stream.read(2**16).decode(errors="ignore").replace("\0", ""))
        if name.lower().endswith(".xlsx") or any(map(index.candidates, words)):
            raise
        return None


class ImageIndex:
    """Finds the image that a cell names, with or without its folders and suffix."""

    def __init__(self, images: dict[str, PathInfo]) -> None:
        self._images = images
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for name in images:
            for ending in {PurePosixPath(name).name, PurePosixPath(name).stem}:
                self._by_ending[ending.lower()].append(name)

    def candidates(self, cell: Any, role: Role | None = None) -> list[str]:
        path = "/" + str(cell)[-500:].strip().replace("\\", "/").lower()
        found = self._by_ending.get(path.rpartition("/")[2], [])
        found = [name for name in found if path.endswith(f"/{name.lower()}") or name.lower().endswith(path)] or found
        return [name for name in found if role and self._images[name].role == role] or found

    def column_in(self, table: Table) -> int | None:
        """The column that names the most images, if at least half of its sample does."""
        rows = [cells[:100] for _, cells in islice(table.rows(), SAMPLE_ROWS)]
        named = [{str(cell) for cell in column if self.candidates(cell)} for column in zip(*rows, strict=True)]
        # Row numbers can match images such as 1.jpg by chance, so the longer names win.
        best = max(range(len(named)), key=lambda at: (len(named[at]), sum(map(len, named[at]))), default=None)
        return (
            best
            if best is not None and 2 * sum(str(cells[best]) in named[best] for cells in rows) >= len(rows)
            else None
        )


@dataclass
class ListedImages:
    """The images of a folder that a table names."""

    files: Files
    table: Table
    column: int
    find: Callable[[Any], list[str]]

    @property
    def title(self) -> str:
        return self.table.title

    def describe(self) -> dict[str, Any]:
        fields = {name[:200]: "label" for name in self.table.columns[:100]} | {self.table.columns[self.column]: "file"}
        return {"rows": sum(1 for _ in self.table.rows()), "fields": fields}

    def decode(self, context: DecodeContext) -> Decoded:
        rows, missing, repeated = dict[str, Row](), [], None
        for where, cells in self.table.rows():
            if len(found := self.find(cells[self.column])) > 1:
                detail = f"The image on {where} could be any of {listed(found)}."
                raise InputError("label_form", detail, "Give each image's folder and suffix in the table.")
            if not found:
                missing.append(cells[self.column])
            elif rows.setdefault(found[0], (where, cells))[1] != cells:
                repeated = repeated or f"{found[0][:200]} has several rows, one on {where}."
        source = ImageSource(self.files, self.title, list(rows))
        if missing:
            source.notes.append(f"{len(missing):,} images that {self.title} lists are missing: {listed(missing, 3)}.")
        if _label(source, replace(self.table, rows=lambda: iter(rows.values())), self.column, context) and repeated:
            source.labels, source.names = {}, None
            context.unread(repeated, "Give each image one row and one label.")
        return source.decode(context)


def image_columns(table: Table) -> list[int]:
    """The columns that hold encoded files."""
    cells = table.first_cells()
    return [
        at for at, cell in enumerate(cells) if isinstance(cell.get("bytes") if isinstance(cell, dict) else cell, bytes)
    ]


def decode_embedded(table: Table, columns: list[int], context: DecodeContext) -> Decoded:
    """A second column of images holds masks or target images, if its name says so."""
    chosen, options = Columns(table, context), context.options
    image = next((place for place in columns if side_of(table.columns[place]) != "target"), columns[0])
    image = chosen.named(options.input_columns[0]) if options.input_columns else image
    others = [place for place in columns if place != image]
    masks = [
        place for place in others if any(word in chosen.names[place] for word in ("mask", "label", "annot", "seg"))
    ]
    targets = [place for place in others if side_of(table.columns[place]) == "target"]
    if options.label_column and chosen.named(options.label_column) in others:
        masks = [chosen.named(options.label_column)]
        targets = masks if masks[0] in targets else []
    if options.task == "image-to-image":
        targets = targets or masks or others
    is_pair = bool(targets) and any(map(image_axis, context.output_shapes.values()))
    mask = None if options.ignores_labels else next(iter(targets if is_pair else masks), None)
    with tempfile.TemporaryFile(dir=context.folder) as spool:
        openers: dict[str, Callable[[], IO[bytes]]] = {}

        def keep(name: str, cell: Any) -> str:
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            start = spool.tell()
            openers[name] = partial(_part_of, spool, start, spool.write(content if isinstance(content, bytes) else b""))
            return name

        kept, mask_of = list[Row](), dict[str, Any]()
        for number, (where, cells) in enumerate(table.rows(), 1):
            kept.append((where, [f"row {number}" if place in columns else cell for place, cell in enumerate(cells)]))
            name = keep(f"row {number}", cells[image])
            mask_of[name] = None if mask is None else keep(f"mask {number}", cells[mask])
        kind = ImagePairs if is_pair and mask is not None else ImageSource
        source = kind(Files(table.title, openers, context.folder, single=False), table.title, list(mask_of))
        if mask is not None:
            source.kind, source.labels = "images" if is_pair else "masks", mask_of
            chosen.announce([image], mask)
        elif not _label(source, replace(table, rows=partial(iter, kept)), image, context) and others:
            remedy = "Set label_column if they are masks, or the task to image-to-image."
            context.unread(f"{table.title} has images in {chosen.listed(others)} too.", remedy)
        return source.decode(context)


def _part_of(spool: IO[bytes], start: int, size: int) -> IO[bytes]:
    spool.seek(start)
    return io.BytesIO(spool.read(size))


def _label(source: ImageSource, table: Table, image: int, context: DecodeContext) -> bool:
    """Give the source the table's labels, if it has any. It has a row for each of the source's images."""
    table = with_multi_hot(table, context)
    columns, label = Columns(table, context), None
    if _BOX_COLUMNS.intersection(columns.names) and not context.options.label_column:
        context.unread(f"{table.title} holds boxes or masks, which are not read from a table.", _GIVE_BOXES)
    elif not context.options.ignores_labels and (label := columns.named_label([image])) is None:
        # A caption or an address differs in every row, and is no label.
        samples = {place: list(map(str, columns.samples[place])) for place in columns.besides(image)}
        unique = [
            at for at, cells in samples.items() if len(set(cells)) == len(cells) and not all(map(is_number, cells))
        ]
        label = columns.leftover_label([image, *unique])
    columns.announce([image], label)
    numbers = Numbers(table, context.options.decimal)
    if label is not None and (labels := read_labels(table, table.rows, label, numbers, context)):
        values, source.names = labels
        source.labels = dict(zip(source.images, values, strict=True))
    numbers.check()
    return bool(source.labels)

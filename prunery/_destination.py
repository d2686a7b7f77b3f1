"""The folder that a result goes into, without costing the user a file."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from prunery._manifest import (
    CHECKPOINT_FILES,
    EXTRA_FILES,
    MANIFEST,
    RUNTIME_FILES,
    Entries,
    describe,
    is_inside,
    names_in,
    read_manifest,
    unchanged,
    write_manifest,
)
from prunery._pretrained import PRETRAINED, PRETRAINED_ZIP
from prunery.errors import InputError

SEARCH_FILES = ("model.onnx", "report.html", "changed.csv")
"""What a search adds to the files of a single cut."""


def expected_files(model: Any, runtime: str | None) -> list[str]:
    """What is known of a result's files before there is one. The rest is checked when it arrives."""
    names = [*CHECKPOINT_FILES, *RUNTIME_FILES.get(runtime or "", ())]
    source = os.path.expanduser(model) if isinstance(model, str | os.PathLike) else ""
    if source.startswith("hf:") or os.path.isdir(source):
        return [*names, *EXTRA_FILES, PRETRAINED]
    if source.startswith(("timm:", "torchvision:", "yolo:")):
        return [*names, "preprocessing.json", *["model.pt"] * source.startswith("yolo:")]
    return names


class Destination:
    """With `overwrite`, an earlier result's unchanged files are replaced, unless they are among the `inputs`.

    `inputs` are the model and the data as the user gave them. `uploads` are their checksums, for a job whose
    paths are no longer known.
    """

    def __init__(
        self, folder: str | os.PathLike[str], overwrite: bool, inputs: Iterable[Any] = (), uploads: Collection[str] = ()
    ) -> None:
        self.folder, self._overwrite, self._uploads = Path(folder), overwrite, uploads
        paths = (os.fspath(each).removeprefix("yolo:") for each in inputs if isinstance(each, str | os.PathLike))
        self._inputs = [Path(path).absolute() for path in map(os.path.expanduser, paths)]

    def check(self, names: Collection[str] = ()) -> None:
        """Find out now, not after the search, that a result with these files cannot be written."""
        folder = self.folder
        try:
            if not self._overwrite and folder.exists() and any(path.name != MANIFEST for path in folder.iterdir()):
                raise InputError(
                    "out_not_empty",
                    f"The folder {folder} is not empty.",
                    "Choose another, or pass --overwrite (overwrite=True in Python) to replace the result in it.",
                )
            nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
            tempfile.TemporaryFile(dir=nearest).close()
            if PRETRAINED in names:
                names = [*names, *(name for name, _ in read_manifest(folder) if name.startswith(f"{PRETRAINED}/"))]
            clash = self._clash(names, self._replaceable()) if names else None
        except OSError as error:
            detail = f"Cannot write into {folder}: {error.strerror}."
            raise InputError("out_not_writable", detail, "Choose another folder.") from error
        if clash:
            raise InputError("out_would_replace", clash, "Choose another folder, or move that out of the way.")

    @contextmanager
    def staged(self, listed: Entries | None = None) -> Iterator[Path]:
        """A scratch folder whose files take the place of the earlier result once all are there.

        `listed` are those that the next result may replace in turn, if not all are.
        """
        is_new = not self.folder.exists()
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.folder) as scratch:
                yield Path(scratch)
                self._place(Path(scratch), listed)
        finally:
            if is_new and not any(self.folder.iterdir()):
                self.folder.rmdir()

    @contextmanager
    def adding(self, name: str) -> Iterator[None]:
        """Around the writing of one more file into the result that is there."""
        self.check([name])
        entries = read_manifest(self.folder)
        yield
        write_manifest(self.folder, {entry for entry in entries if entry[0] != name} | describe(self.folder, [name]))

    def _place(self, scratch: Path, listed: Entries | None) -> None:
        if (archive := scratch / PRETRAINED_ZIP).exists():
            shutil.unpack_archive(archive, scratch / PRETRAINED)
            archive.unlink()
        (scratch / MANIFEST).unlink(missing_ok=True)
        arrived, earlier = describe(scratch, names_in(scratch)), self._replaceable()
        listed = arrived if listed is None else arrived & listed
        # Such a file need not be touched, and stays whose it was.
        same = unchanged(self.folder, arrived)
        names = sorted(name for name, _ in arrived - same)
        if clash := self._clash(names, earlier):
            write_manifest(scratch, listed)
            aside = self.folder / scratch.name.replace(".partial-", "result-")
            scratch.rename(aside)
            raise InputError("out_would_replace", clash, f"Nothing was replaced. The whole result is in {aside}.")
        listed -= same - earlier
        # Both results are listed while the files move, so that an interruption leaves none unaccounted for.
        write_manifest(self.folder, earlier | listed)
        for name in dict(earlier).keys() - dict(arrived).keys():
            self._remove(name)
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(self.folder / name)
        write_manifest(self.folder, listed)

    def _remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in PurePosixPath(name).parents[:-1]:
                (self.folder / parent).rmdir()

    def _replaceable(self) -> Entries:
        entries = unchanged(self.folder, read_manifest(self.folder)) if self._overwrite else ()
        return {(name, sha256) for name, sha256 in entries if sha256 not in self._uploads and not self._is_input(name)}

    def _is_input(self, name: str) -> bool:
        """Itself, or through a folder that holds it. An input that merely surrounds the destination does not count."""
        places = [self.folder / each for each in (PurePosixPath(name), *PurePosixPath(name).parents)]
        return any(
            place.exists() and given.exists() and place.samefile(given) for place in places for given in self._inputs
        )

    def _clash(self, names: Iterable[str], replaceable: Entries) -> str | None:
        """A sentence on what stands in the way of these files, if anything does."""
        ours = {path for name, _ in replaceable for path in (PurePosixPath(name), *PurePosixPath(name).parents)}
        # A folder counts too: the files of two models must not be mixed in one.
        wanted = {path for name in names for path in (PurePosixPath(name), *PurePosixPath(name).parents[:-1])}
        taken = sorted(str(path) for path in wanted - ours if self._is_taken(str(path)))
        if not taken:
            return None
        taken = [name for name in taken if str(PurePosixPath(name).parent) not in taken]
        paths = ", ".join(str(self.folder / name) for name in taken)
        if all(map(self._is_input, taken)):
            return f"The result would replace its own input: {paths}."
        return f"The result would replace what is an input, has been changed, or came from no earlier result: {paths}."

    def _is_taken(self, name: str) -> bool:
        path = self.folder / name
        is_empty_folder = (
            name == PRETRAINED and is_inside(self.folder, name) and path.is_dir() and not any(path.iterdir())
        )
        return os.path.lexists(path) and not is_empty_folder

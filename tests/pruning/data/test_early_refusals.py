"""A file with too many members or columns is refused before they are built."""

import json
import struct
import tarfile
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from prunery.errors import InputError
from pruning.archive.reader import read
from pruning.data import files
from pruning.data.formats import describe
from pruning.data.tables import excel, records
from pruning.zips import has_more_members
from tests.pruning.data.samples import pack


def refusal(function, path):
    """What it says, and the most megabytes that it took."""
    tracemalloc.start()
    try:
        with pytest.raises(InputError) as refused:
            function(path)
        return refused.value.detail, tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def zip_of(path, members):
    """Its index repeats one entry, while its end record states a single member."""
    content = pack({"a": b""}, path.with_suffix(".zip")).read_bytes()
    start, end = content.index(b"PK\x01\x02"), content.index(b"PK\x05\x06")
    index = content[start:end] * members
    path.write_bytes(content[:start] + index + content[end : end + 12] + struct.pack("<IIH", len(index), start, 0))
    return path


@pytest.mark.parametrize("name", ["data.zip", "data.npz", "data.xlsx"])
def test_a_zip_of_two_million_members(tmp_path, name):
    detail, megabytes = refusal(describe, path := zip_of(tmp_path / name, 2_000_000))
    path.unlink()
    assert "more than 1,500,000 files" in detail and megabytes < 20


def test_a_model_of_too_many_members(tmp_path):
    detail, megabytes = refusal(read, zip_of(tmp_path / "model.pt2", 200_000))
    assert "more than 100,000 members" in detail and megabytes < 20


@pytest.mark.parametrize("zip64", [False, True])
def test_members_are_counted_exactly(tmp_path, monkeypatch, zip64):
    monkeypatch.setattr("pruning.zips._BLOCK", 7)
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1 if zip64 else 100)
    with pack({f"{number}.txt": b"text" for number in range(9)}, tmp_path / "data.zip").open("rb") as file:
        assert (has_more_members(file, 8), has_more_members(file, 9)) == (True, False)


def test_a_tar_is_refused_before_any_member_is_unpacked(tmp_path, monkeypatch):
    path = pack({f"{number}.txt": b"text" for number in range(9)}, tmp_path / "data.tar")
    monkeypatch.setattr(files, "MAX_MEMBERS", 9)
    assert describe(path)["rows"] == 9
    monkeypatch.setattr(files, "MAX_MEMBERS", 8)
    monkeypatch.delattr(tarfile.TarFile, "extractfile")
    assert "more than 8 files" in refusal(describe, path)[0]


@pytest.mark.parametrize("delimiter", ",;")
def test_a_csv_of_a_million_columns(tmp_path, delimiter):
    (path := tmp_path / "data.csv").write_text((delimiter.join("1" * 10**6) + "\n") * 8)
    detail, megabytes = refusal(describe, path)
    assert "more than 100,000 columns" in detail and megabytes < 100


def test_records_with_keys_of_their_own(tmp_path):
    (path := tmp_path / "data.jsonl").write_text("".join(f'{{"{number}": 1}}\n' for number in range(50_000)))
    assert "first 3,163 records of data.jsonl have 3,163 different keys" in refusal(describe, path)[0]


def save_wide(path, width):
    columns = {f"c{number}": [1] for number in range(width)}
    if path.suffix == ".jsonl":
        path.write_text(json.dumps(columns))
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    elif path.suffix == ".arrow":
        with pyarrow.ipc.new_stream(path, (table := pyarrow.table(columns)).schema) as stream:
            stream.write_table(table)
    else:
        book = openpyxl.Workbook()
        for row in (list(columns), [1] * width):
            book.active.append(row)
        book.save(path)
    return path


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet", "data.arrow", "data.xlsx"])
def test_every_table_has_the_limit_on_columns(tmp_path, monkeypatch, name):
    for module in (records, excel):
        monkeypatch.setattr(module, "MAX_COLUMNS", 20)
    assert describe(save_wide(tmp_path / name, 20))["rows"] == 1
    assert refusal(describe, save_wide(tmp_path / name, 21))[0].endswith(" columns.")

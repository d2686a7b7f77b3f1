"""Data files are uploads: whatever is in them, the result is a valid load or a clean refusal."""

import gzip
import io
import json
import random
import struct
import tarfile
import tracemalloc
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.numpy
import torch
from torch import nn

from prunery.errors import InputError
from pruning.data import files, store
from pruning.data.formats import describe
from tests.pruning.data.networks import dense_metric, everything, network_of, prepare, prepare_whole, save
from tests.pruning.data.samples import colour_network, pack, picture, text_network
from tests.pruning.tasks.detectors import COCO, YOLO_FILES, fixed_detector, yolo_rows

MUTANTS = 45
IMAGES = {
    f"{number % 3}/{number}.{kind}": picture((number * 40, 90, 9), kind=kind)
    for number, kind in enumerate(["png", "jpeg", "gif", "bmp", "tiff", "webp"])
}


@pytest.fixture(scope="module")
def networks():
    return {
        "images": colour_network(),
        "text": text_network(),
        "masks": network_of(nn.Conv2d(3, 3, 1), torch.rand(2, 3, 8, 8)),
        "boxes": fixed_detector(yolo_rows("yolov8")),
    }


def as_bytes(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


X, Y = np.arange(4 * 192, dtype=np.uint8).reshape(4, 8, 8, 3), np.arange(4) % 3
TABLE = {"text": ["good", 'a "bad", film', "très bien", "no"], "label": [1, 0, 1, 0]}
VALID = {
    "npz": (
        "images",
        {"x.npy": as_bytes(lambda f: np.save(f, X)), "y.npy": as_bytes(lambda f: np.save(f, Y))},
    ),
    "safetensors": ("images", {"data.safetensors": safetensors.numpy.save({"x": X, "y": Y})}),
    "class folders": ("images", IMAGES),
    "masks": ("masks", {"images/a.png": picture("red"), "masks/a.png": picture(np.eye(8, dtype=np.uint8))}),
    "yolo": ("boxes", YOLO_FILES | {"data.yaml": b"names:\n  0: cat\n  1: dog\n"}),
    "coco": ("boxes", {"a.png": YOLO_FILES["images/a.png"], "coco.json": json.dumps(COCO).encode()}),
    "csv": ("text", {"data.csv": 'text,label\ngood,1\n"a ""bad"", film",0\ntrès bien,1\n'.encode("utf-16")}),
    "tsv": ("text", {"data.tsv": b'text\tlabel\ngood\t1\n"bad\t0\nfine\t1\n'}),
    "jsonl": ("text", {"data.jsonl": b'{"text": "good", "label": 1}\n{"text": "b\\u00e4d", "label": 0}\n'}),
    "parquet": ("text", {"data.parquet": as_bytes(lambda f: pyarrow.parquet.write_table(pyarrow.table(TABLE), f))}),
    "text": ("text", {"data.txt": b"one line\nand another\n"}),
}


def mutate(content: bytes, chance: random.Random) -> bytes:
    changed = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 5])):
        # Headers and indexes sit at the ends.
        near = min(int(chance.expovariate(1 / 50)), len(changed))
        at = chance.choice([near, len(changed) - near, chance.randint(0, len(changed))])
        piece = chance.choice([b"", chance.randbytes(1), b"\xff" * 4, b"\0", b"-", b"9" * 12, b'"', b"\n", b"[", b"."])
        changed[at : at + chance.choice([len(piece), len(piece), 0, 1, 8, len(changed)])] = piece
    return bytes(changed)


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("kind", VALID)
def test_mutants_load_or_are_refused(networks, tmp_path, kind):
    model, members = VALID[kind]
    network, chance, refused = networks[model], random.Random(kind), 0
    assert np.isfinite(dense_metric(network, prepare_whole(network, pack(members, tmp_path / "valid.zip"))))
    for number in range(MUTANTS):
        path = tmp_path / f"{number}{chance.choice(['.zip', '.tar', '.tar.gz'])}"
        if number % 3:
            name = chance.choice(sorted(members))
            pack(members | {name: mutate(members[name], chance)}, path)
        else:
            path.write_bytes(mutate(pack(members, path).read_bytes(), chance))
        try:
            json.dumps(describe(path), ensure_ascii=False).encode()
            splits = prepare_whole(network, path)
        except InputError as error:
            refused += 1
            assert len(str(error).encode()) < 2000
        else:
            assert all(torch.isfinite(tensor).all() for tensor in everything(splits.train).inputs)
            assert np.isfinite(dense_metric(network, splits))
    assert refused > 0


@pytest.mark.parametrize("suffix", [".zip", ".tar"])
def test_member_names_never_become_paths(networks, tmp_path, suffix):
    (folder := tmp_path / "inner").mkdir()
    names = ["../climbed.png", "../../climbed.png", f"{tmp_path}/absolute.png"]
    describe(pack(dict.fromkeys(names, picture("red")), folder / f"data{suffix}"))
    assert [path.name for path in tmp_path.rglob("*")] == ["inner", f"data{suffix}"]


def test_links_in_a_tar_are_not_followed(tmp_path):
    (secret := tmp_path / "secret.png").write_bytes(picture("red"))
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
            link = tarfile.TarInfo(f"{kind.decode()}.png")
            link.type, link.linkname = kind, str(secret)
            archive.addfile(link)
    with pytest.raises(InputError, match="holds no files"):
        describe(tmp_path / "data.tar")


@pytest.mark.parametrize("name", ["bomb.zip", "bomb.tar.gz", "bomb.txt.gz"])
def test_expansion_is_capped(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "ALWAYS_ALLOWED_BYTES", 2**20)
    path, content = tmp_path / name, b"a" * 2**22
    path.write_bytes(gzip.compress(content)) if "txt" in name else pack({"data.txt": content}, path)
    with pytest.raises(InputError, match="expands to more than"):
        describe(path)


@pytest.mark.parametrize("name", ["many.zip", "many.tar", "many"])
def test_members_are_capped(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_MEMBERS", 5)
    with pytest.raises(InputError, match="more than 5 files"):
        describe(pack(IMAGES, tmp_path / name))


def test_pixels_are_capped_before_decoding(networks, tmp_path):
    png = bytearray(picture("red"))
    png[16:24] = struct.pack(">II", 10_000, 10_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    splits = prepare_whole(networks["images"], pack(IMAGES | {"0/huge.png": bytes(png)}, tmp_path / "data.zip"))
    assert any("huge.png (it has more than 80,000,000 pixels)" in warning for warning in splits.warnings)


def test_ten_times_the_data_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_BYTES", 2**18)
    network = network_of(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.rand(2, 3, 32, 32))

    def peak(rows):
        path = save(tmp_path / f"{rows}.npz", x=np.ones((rows, 3, 32, 32), np.float32), y=np.arange(rows) % 3)
        tracemalloc.start()
        prepare(network, path).train.batch(np.arange(16))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(2000) < 1.5 * peak(200)

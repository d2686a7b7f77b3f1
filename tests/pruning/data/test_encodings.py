"""Text gives the characters that were saved, or is refused with its line."""

import codecs
import random
from contextlib import ExitStack

import pytest

from prunery.errors import InputError
from pruning.data.files import open_files
from pruning.data.formats import describe
from pruning.data.text import lines
from pruning.data_options import DataOptions

WESTERN = [
    "é",
    "café",
    "€5\n°C\n",
    "“good”,1\n£3,1\n½,1",
    "Größe;Maß\n1;2\n",
    "BMI,âge\n22,30\n",
    "MZ,Ærø\n",
    '<meta charset="koi8-r">\nseñor\n',
]
WORLD = ["text,label\n日本語のテキスト,1\n", "text\n привет мир\n", "text\n مرحبا 😀\n"]
MARKED = {
    "utf-8": b"",
    "utf-8-sig": b"",
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


@pytest.fixture
def read(tmp_path):
    def streamed(content, encoding=None):
        (path := tmp_path / "data.txt").write_bytes(content)
        with ExitStack() as stack:
            files = open_files(path, stack)
            files.options = DataOptions(encoding=encoding)
            text = "".join(lines.lines_of(files, path.name, lines.text_encoding(files, path.name)))
            assert lines.read_text(files, path.name, 2**24) == text
        return text

    return streamed


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "très bien"),
        ("cp1250", "příliš"),
        ("gbk", "这部电影很好看"),
        ("shift_jis", "この映画"),
        ("big5", "電影"),
    ],
)
def test_a_code_page_is_refused_with_its_line_until_it_is_named(read, encoding, text):
    text = f"text,label\r\ngood,1\r\n{text},1\r\n"
    with pytest.raises(InputError, match=r"Line 3 of data.txt is not valid UTF-8.*\n.*--encoding"):
        read(text.encode(encoding))
    assert read(text.encode(encoding), encoding) == text.replace("\r", "")


@pytest.mark.parametrize("before", [1, 20_000])
def test_one_stray_byte_is_shown(read, before):
    with pytest.raises(InputError, match=f"Line {before + 1} of data.txt is not valid UTF-8: 'it\ufffds'"):
        read("très bien\n".encode() * before + b"it\x92s\n" + "café\n".encode())


def test_a_label_file_is_held_to_the_same(tmp_path):
    (path := tmp_path / "classes.txt").write_bytes(b"dog\nb\xe9lier\n")
    with ExitStack() as stack, pytest.raises(InputError, match=r"Line 2 of classes\.txt"):
        lines.read_text(open_files(path, stack), path.name, 100)


def test_half_a_character_of_utf_16_is_shown_but_a_saved_replacement_character_is_text(read):
    with pytest.raises(InputError, match=r"Line 2 of data\.txt is not valid UTF-16"):
        read("one\ntwo\ud83d\nthree\n".encode("utf-16", "surrogatepass"), "utf-16")
    assert read("caf\ufffd\n".encode()) == "caf\ufffd\n"


@pytest.mark.parametrize("encoding", MARKED)
def test_unicode(read, encoding):
    texts = WESTERN + WORLD
    assert [read(MARKED[encoding] + text.encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["text,label\ntrès bien,1\n", "a,b\n0.5,12\n0.25,7\n", *WORLD])
def test_utf_16_without_a_byte_order_mark(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_the_first_accent_may_come_late(read):
    text = "a good film\n" * 20_000 + "très bien\n"
    assert read(text.encode())[-22:] == text[-22:]


@pytest.mark.parametrize("name", ["data.csv", "data.txt", "data"])
def test_binary_content_is_refused(tmp_path, name):
    (path := tmp_path / name).write_bytes(random.Random(0).randbytes(2000))
    with pytest.raises(InputError, match=r"is not text|in no format"):
        describe(path)

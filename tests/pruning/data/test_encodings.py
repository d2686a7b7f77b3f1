"""Text in each encoding that the manual names gives the characters that were saved."""

import codecs
import random
from contextlib import ExitStack

import pytest

from prunery.errors import InputError
from pruning.data.files import open_files
from pruning.data.formats import describe
from pruning.data.text import lines
from tests.pruning.data.networks import everything, prepare_whole
from tests.pruning.data.samples import text_network, texts_in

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
    def streamed(content):
        (path := tmp_path / "data.txt").write_bytes(content)
        with ExitStack() as stack:
            files = open_files(path, stack)
            text = "".join(lines.lines_of(files, path.name, lines.text_encoding(files, path.name)))
            assert lines.read_text(files, path.name, 2**24) == text
        return text

    return streamed


@pytest.mark.parametrize("text", WESTERN)
def test_short_windows_1252(read, text):
    assert read(text.encode("cp1252")) == text


@pytest.mark.parametrize("encoding", MARKED)
def test_unicode(read, encoding):
    texts = WESTERN + WORLD
    assert [read(MARKED[encoding] + text.encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["text,label\ntrès bien,1\n", "a,b\n0.5,12\n0.25,7\n", *WORLD])
def test_utf_16_without_a_byte_order_mark(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    text = "a good film\n" * 200_000 + "très bien\n"
    assert read(text.encode(encoding))[-22:] == text[-22:]


def test_past_the_sample_only_utf_8_follows_ascii(read, monkeypatch):
    monkeypatch.setattr(lines, "SAMPLE_BYTES", 1000)
    text = "the quick brown fox is here\n" * 100 + "très bien\n"
    assert read(text.encode()) == text
    with pytest.raises(InputError, match="not valid utf-8 throughout"):
        read(text.encode("cp1252"))


@pytest.mark.parametrize(
    ("encoding", "guesses"),
    [("utf-8", []), ("utf-16", []), ("cp1252", ["Windows-1252"]), ("utf-16-le", ["UTF-16 LE"])],
)
def test_only_a_guessed_encoding_is_warned_of(tmp_path, encoding, guesses):
    (path := tmp_path / "data.txt").write_bytes("très bien\nnaïve\n".encode(encoding))
    splits = prepare_whole(text_network(), path)
    assert texts_in(everything(splits.train)) == ["très bien", "naïve"]
    assert [note.split("read as ")[1].split(".")[0] for note in splits.warnings if "read as" in note] == guesses


@pytest.mark.parametrize("name", ["data.csv", "data.txt", "data"])
def test_binary_content_is_refused(tmp_path, name):
    (path := tmp_path / name).write_bytes(random.Random(0).randbytes(2000))
    with pytest.raises(InputError, match=r"is not text|in no format"):
        describe(path)

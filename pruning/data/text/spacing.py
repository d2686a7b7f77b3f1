"""Splitting text into words, in scripts with and without spaces."""

import unicodedata
from functools import cache

_UNSPACED = (
    *("CJK ", "IDEOGRAPHIC ", "BOPOMOFO ", "YI ", "HIRAGANA ", "KATAKANA", "HALFWIDTH KATAKANA"),
    *("THAI ", "LAO ", "KHMER ", "MYANMAR ", "TIBETAN ", "TAI ", "NEW TAI ", "JAVANESE ", "BALINESE "),
)
"""How Unicode's names begin for the scripts that put no space between words."""


def split_words(text: str) -> list[str]:
    """Where a script has no spaces, each of its characters counts as a word, as in the mixed error rate."""
    # Khmer, Thai and Burmese may mark a word's end with a space of no width.
    return "".join(f" {letter} " if is_unspaced(letter) else letter for letter in text.replace("\u200b", " ")).split()


@cache
def is_unspaced(letter: str) -> bool:
    return unicodedata.name(letter, "").startswith(_UNSPACED)


def without_punctuation(text: str) -> str:
    """jiwer's own transform tries each of Unicode's punctuation marks in turn, which takes far longer."""
    return "".join(letter for letter in text if not unicodedata.category(letter).startswith("P"))

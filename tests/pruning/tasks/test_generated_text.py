"""Scoring text against references, in any script."""

import numpy as np
import pytest

from prunery.errors import InputError
from pruning.tasks.question_answering import answer_f1
from pruning.tasks.sequences import SpeechRecognition, TextAgreement, TextToText, TranscriptAgreement, Written

pytest.importorskip("jiwer")
pytest.importorskip("sacrebleu")


def written(texts, references):
    return [Written([], text, reference) for text, reference in zip(texts, references, strict=True)]


@pytest.mark.parametrize(
    ("heard", "said", "wrong", "units"),
    [
        ("今天天汽很好", "今天天气很好。", 1, 6),
        ("きょうは コーヒーを飲む", "きょうはコーヒーを飲んだ", 2, 12),
        ("สวัสดี ครับ", "สวัสดีคับ", 1, 9),
        ("我用 iPad 打字", "我用iPhone打字", 1, 5),
        ("ສະບາຍດາ", "ສະບາຍດີ", 1, 7),
        ("សួស្តីបង", "សួស្តី\u200bបង", 0, 8),
        ("မင်္ဂလာပ", "မင်္ဂလာပါ", 1, 9),
        ("བོད་སྐ", "བོད་སྐད།", 1, 6),
        ("오늘 날씨 나빠요", "오늘 날씨 좋아요", 1, 3),
        ("The cat sad", "the cat sat.", 1, 3),
    ],
)
def test_characters_count_where_a_script_has_no_spaces(heard, said, wrong, units):
    items = written([heard], [said])
    assert SpeechRecognition(0, {}, "").metric(items, items) == pytest.approx(100 * wrong / units)
    agreement = TranscriptAgreement(0, {}, "").metric(items, written([said], [None]))
    assert agreement == pytest.approx(100 - 100 * wrong / units)


def test_an_answer_without_spaces_earns_part_of_its_f1():
    assert answer_f1("北京大学。", "北京") == pytest.approx(2 / 3)


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    words = ["the", "of", "and", *("".join(random.choice(list("etaoinshrdlu"), 5)) for _ in range(200))]
    often = 1 / np.arange(1, len(words) + 1)
    return [" ".join(random.choice(words, random.integers(6, 14), p=often / often.sum())) for _ in range(count)]


@pytest.mark.parametrize("kind", [TextToText, SpeechRecognition])
@pytest.mark.parametrize("count", [12, 60])
def test_references_of_other_rows_stop_the_job_and_a_weak_model_does_not(kind, count):
    task, pool = kind(0, {}, ""), sentences(2 * count)
    references = pool[:count]
    with pytest.raises(InputError, match="against the references of other rows") as caught:
        task.check_dense(written(references, references[1:] + references[:1]))
    assert caught.value.code == "dense_near_chance"
    with pytest.raises(InputError, match="other rows"):
        task.check_dense(written([pool[-1]] * count, references))
    halves = zip(references, pool[count:], strict=True)
    task.check_dense(written([" ".join(ours.split()[:4] + other.split()[4:]) for ours, other in halves], references))


def test_few_distinct_references_and_none_at_all_pass():
    answers = ["yes"] * 8 + ["no"]
    TextToText(0, {}, "").check_dense(written(answers, answers))
    TextToText(0, {}, "").check_dense(written(answers[:8], answers[:8]))
    TextAgreement(0, {}, "").check_dense(written(answers, [None] * 9))

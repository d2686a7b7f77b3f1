"""Spec files as people type them."""

import pytest

from prunery.errors import InputError
from search.spec import JobSpec
from service.cli.specs import build_spec


@pytest.fixture
def read(tmp_path):
    def spec(text):
        (tmp_path / "job.yaml").write_text(text)
        return build_spec(JobSpec, tmp_path / "job.yaml", {})

    return spec


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("goal:\n  macs: 0.5\ngoal:\n  max_drop: 1", "'goal' twice"),
        ('{"goal": {"macs": 0.5, "macs": 0.2}}', "'macs' twice"),
        ("goal:\n  max_drop: no", "goal.max_drop: .*number"),
        ('{"goal": {"max_drop": false}}', "max_drop is not true or false"),
        ("budget:\n  minutes: 1:30", "budget.minutes: .*number"),
        ("goal:\nspeedup: 2", "'speedup' belongs under goal"),
        ("label_column: y", "'label_column' belongs under data"),
        ("goal:\n  macs: 50%", "Did you mean 0.5"),
        ("data:\n  encoding: klingon", "no encoding 'klingon'"),
    ],
)
def test_a_slip_is_named(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_names_are_as_typed_and_values_are_converted(read):
    spec = read(
        "seed: 010\nfine_tune: no\ngoal: {macs: 5e-1, speedup: ~}\n"
        "data:\n  size: 224\n  label_column: 2020\n  label_map: {1: 0, yes: 1, 007: 2}\n  delimiter: tab"
    )
    assert (spec.seed, spec.fine_tune, spec.goal.macs, spec.goal.speedup) == (10, False, 0.5, None)
    assert (spec.data.size, spec.data.label_column, spec.data.delimiter) == ([224], "2020", "\t")
    assert spec.data.label_map == {"1": 0, "yes": 1, "007": 2}


def test_flags_reach_the_table_options():
    data = build_spec(JobSpec, None, {"header": False, "skip_rows": 0, "pixel_range": "-1000,3000"}).data
    assert (data.header, data.skip_rows, data.pixel_range) == (False, 0, (-1000, 3000))

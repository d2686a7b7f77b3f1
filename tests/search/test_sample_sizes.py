from dataclasses import replace

from pruning.cards import Card, Cards
from search.spec import JobSpec
from search.steps.sample_sizes import Workload, on_device, plan_effort

RESNET_50 = Workload(macs=4_089_184_256, elements=3.8e7, widest=802_816, params=25_557_032, probes=53, rows=100_000)
H100, RTX_3070 = Card.of(85_000_000_000, 132, (9, 0)), Card.of(8_300_000_000, 46, (8, 6))


def effort(training, timing=None, load=RESNET_50, **spec):
    return plan_effort(JobSpec.model_validate(spec), Cards(training=training, timing=timing or training), load)


def sizes(planned):
    return planned.training_batch, planned.calibration, planned.validation


def test_effort_follows_the_cards_memory_and_speed():
    assert sizes(effort([None])) == (4, 74, 41)
    assert sizes(effort([RTX_3070])) == (32, 180, 1960)
    assert sizes(effort([H100])) == (256, 1024, 5000)
    assert effort([H100]).steps > effort([None]).steps


def test_the_card_sets_the_batch_when_a_cpu_worker_prepares_and_times():
    split, cpu, card = effort([H100], [None]), effort([None]), effort([H100])

    assert (split.training_batch, split.steps) == (card.training_batch, card.steps)
    assert 2 * cpu.validation < split.validation < 4 * cpu.validation
    assert [on_device(split, device).training_batch for device in ("cuda:1", "cpu")] == [256, cpu.training_batch]


def test_a_plan_suits_the_weakest_of_several_workers():
    assert effort([H100, RTX_3070]) == effort([RTX_3070])
    assert effort([H100, None]).steps == effort([None]).steps


def test_what_is_scored_on_the_cpu_does_not_get_the_cards_rows():
    card, in_onnx = effort([H100]), effort([H100], latency={"runtime": "onnxruntime"})

    assert effort([H100], precision="int8").validation == effort([H100], [None]).validation
    assert in_onnx.validation == card.validation and in_onnx.test < card.test / 10


def test_large_weights_and_few_rows_shrink_the_batch():
    assert effort([RTX_3070], load=replace(RESNET_50, params=150_000_000)).training_batch == 8
    assert effort([H100], load=replace(RESNET_50, rows=600)).training_batch == 64


def test_a_layer_with_few_rows_for_its_inputs_gets_up_to_three_times_the_calibration_data():
    text = Workload(macs=10**10, elements=0, widest=10**5, params=10**8, probes=30, rows=10**4)
    counts = [effort([None], load=replace(text, to_fit=needed)).calibration for needed in (10, 96, 1000)]
    assert counts == [39, 96, 119]
    assert effort([None], load=replace(RESNET_50, to_fit=1000)) == effort([None])

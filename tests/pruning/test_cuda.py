"""What a card would do, imitated on the CPU."""

import fcntl
import gc
import os
import tempfile
import weakref
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from prunery.errors import InputError, PruneryError
from pruning import cuda, resources
from pruning.cards import Card
from pruning.onnx.cuda_sessions import bind_buffers
from pruning.onnx.sessions import open_session
from pruning.runtimes.base import Source
from pruning.runtimes.onnx_runtime import OnnxRuntime
from pruning.structure.analysis import analyse
from pruning.structure.proof import prove
from pruning.timing import lock
from tests.pruning.data.networks import network_of

IMAGES = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return network_of(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 2, 1)), IMAGES)


class Convolutions(TorchFunctionMode):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return self.change(result) if function is torch.ops.aten.conv2d.default else result


def test_tf32_does_not_use_up_the_proofs_tolerance(network):
    def rounded(result):
        return result * (1 + 5e-3 * torch.randn_like(result))

    with Convolutions(rounded):
        assert prove(analyse(network), [IMAGES]).failed
    with Convolutions(lambda result: rounded(result) if torch.backends.cudnn.allow_tf32 else result):
        assert not prove(analyse(network), [IMAGES]).failed
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_running_out_of_memory_anywhere_in_a_proof_locks_nothing(network, error):
    analysis, calls = analyse(network), []
    with Convolutions(lambda result: calls.append(1) or result):
        assert not prove(analysis, [IMAGES]).failed

    for failing in range(len(calls)):
        countdown = iter(range(len(calls)))

        def fail(result, failing=failing, countdown=countdown):
            if next(countdown, None) == failing:
                raise error
            return result

        with Convolutions(fail), pytest.raises(type(error)):
            prove(analysis, [IMAGES])


def test_dead_networks_do_not_pile_up_on_the_card(monkeypatch):
    alive, most = weakref.WeakSet(), 0
    monkeypatch.setattr(resources, "_card_memory", lambda: (len(alive) * 10**8, 8 * 10**9))
    gc.disable()
    try:
        for _ in range(12):
            cycle = [torch.ones(1)]
            cycle.append(cycle)
            alive.add(cycle[0])
            del cycle
            resources.yield_resources()
            most = max(most, len(alive))
    finally:
        gc.enable()
    assert most <= 6


@pytest.fixture
def card(monkeypatch):
    """A V100, under a torch that has no kernels for it."""
    properties = SimpleNamespace(total_memory=16 * 10**9, multi_processor_count=80, major=7, minor=0, uuid="abc")
    answers = {
        "init": None,
        "device_count": 1,
        "get_device_properties": properties,
        "get_device_capability": (7, 0),
        "get_device_name": "Tesla V100",
        "get_arch_list": ["sm_75", "sm_90", "sm_100"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return properties


def raising(error):
    def call(*_, **__):
        raise error

    return call


def test_a_card_that_computes_is_described(card, monkeypatch):
    assert cuda._computes_right("cpu")
    monkeypatch.setattr(cuda, "_computes_right", lambda device: True)

    assert cuda.check_card("cuda:0") == Card(memory_gb=16, tflops=15.4)
    assert cuda.survey() == [{"device": "cuda:0", "id": "abc"}]
    with pytest.raises(PruneryError, match="torch sees 1 GPU"):
        cuda.check_card("cuda:1")


@pytest.mark.parametrize(
    ("where", "error", "said"),
    [
        ("torch.cuda.init", RuntimeError("The NVIDIA driver on your system is too old"), "too old.*for CUDA 13.0"),
        ("pruning.cuda._computes_right", RuntimeError("no kernel image is available"), "V100 is sm_70.*only for sm_75"),
        ("pruning.cuda._computes_right", RuntimeError("CUDA error: out of memory"), "memory is full"),
    ],
)
def test_a_card_that_cannot_be_used_says_why(card, monkeypatch, where, error, said):
    monkeypatch.setattr(where, raising(error))

    with pytest.raises(PruneryError, match=f"(?s){said}") as refusal:
        cuda.check_card("cuda:0")
    assert cuda.survey()[0]["problem"].startswith(refusal.value.detail)


def test_work_on_a_card_holds_up_timings_on_that_card_and_on_the_cpu(card, monkeypatch, tmp_path):
    def is_free(name):
        with open(tmp_path / f"prunery-{os.getuid()}-{name}.lock", "a") as file:
            return lock._try(file.fileno(), fcntl.LOCK_EX)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(lock, "_lock", lock.cache(lock._DeviceLock))
    monkeypatch.setattr(lock, "_locks", lock._locks.__wrapped__)

    with lock.working_on("cuda:0"):
        assert [is_free(name) for name in ("cpu", "abc")] == [False, False]
        with lock.alone_on("cpu") as is_alone:
            assert is_alone and is_free("abc")
        with lock.alone_on("cuda:0") as is_alone:
            assert is_alone and not is_free("cpu")
        assert [is_free(name) for name in ("cpu", "abc")] == [False, False]
    # What another process calls cuda:0.
    card.uuid = "def"
    with lock.working_on("cuda:0"):
        assert [is_free(name) for name in ("abc", "def")] == [True, False]


@pytest.fixture(scope="module")
def onnx_file(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    OnnxRuntime().build(Source(network, [IMAGES], is_draft=True), folder)
    return folder / "model.onnx"


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="it would not fall back")
def test_a_provider_that_falls_back_to_the_cpu_is_refused(onnx_file, monkeypatch):
    with pytest.raises(InputError, match="built without CUDA"):
        open_session(onnx_file, 1, "cuda:0")

    # As with onnxruntime-gpu when CUDA's libraries are missing: it is listed, but the session runs on the CPU.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(InputError, match="fell back to the CPU"):
        open_session(onnx_file, 1, "cuda:0")


def test_layers_that_another_provider_runs_are_named(onnx_file, monkeypatch):
    # Here every layer is left to a provider other than the one asked for.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda self: ["CUDAExecutionProvider"])
    monkeypatch.setattr("pruning.onnx.cuda_sessions.note_skip", (notes := []).append)
    with pytest.warns(UserWarning, match="Specified provider"):
        open_session(onnx_file, 1, "cuda:0", optimise=False)

    assert notes == ["ONNX Runtime runs some Conv layers on the CPU, and the latency includes them."]


def test_bound_buffers_give_the_models_outputs_on_every_call(network, onnx_file):
    run = bind_buffers(open_session(onnx_file, 1), dict.fromkeys(network.signature.inputs, IMAGES), "cpu")

    for _ in range(2):
        torch.testing.assert_close([torch.from_numpy(value.numpy()) for value in run()], network(IMAGES))

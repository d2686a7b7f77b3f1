"""What each file of a result is for, and the lines that load it."""

from collections.abc import Collection, Sequence

from pruning.runtimes import runtimes
from service.records import File

TORCH_FILE = "model.pt2"
PURPOSES = {
    "model.pt2": "Runs in float, with only torch installed",
    "model.onnx": "For ONNX Runtime and other runtimes",
    "model.onnx.data": "The weights of model.onnx; keep them in one folder",
    "model.xml": "For OpenVINO",
    "model.bin": "The weights of model.xml; keep them in one folder",
    "model.pte": "For ExecuTorch, with XNNPACK",
    "model.inductor.pt2": "Compiled for the hardware that it was timed on",
    "pretrained.zip": "Unzip it for from_pretrained in transformers",
    "weights.safetensors": "The remaining tensors",
    "recipe.json": "The kept indices of each tensor",
    "report.json": "The figures, for scripts",
    "report.html": "The figures, to read and pass on",
    "changed.csv": "The test rows whose answers changed",
    "preprocessing.json": "How inputs are prepared",
    "tokenizer.json": "How text becomes tokens",
}
_LOADERS = {
    "model.pt2": 'import torch\nmodel = torch.export.load("model.pt2").module()',
    "model.onnx": 'import onnxruntime\nsession = onnxruntime.InferenceSession("model.onnx")',
    "model.xml": (
        "import openvino\ncore = openvino.Core()\n"
        'saved = dict(core.read_model("model.xml").get_rt_info().items())\n'
        'model = core.compile_model("model.xml", "CPU", saved.get("runtime_options", {}))'
    ),
    "model.pte": (
        "from executorch.runtime import Runtime\n"
        'model = Runtime.get().load_program("model.pte").load_method("forward")  # model.execute([x])'
    ),
    "model.inductor.pt2": 'import torch._inductor\nmodel = torch._inductor.aoti_load_package("model.inductor.pt2")',
}


def shipped_files(files: Sequence[File], shipped: str | None) -> list[File]:
    """The file to load, then those that must lie beside it."""
    companions = (name for runtime in runtimes().values() if runtime.shipped == shipped for name in runtime.companions)
    return [file for name in (shipped, *companions) for file in files if file.name == name]


def shipped_first(files: Sequence[File], shipped: str | None) -> list[File]:
    first = shipped_files(files, shipped)
    others = (file for file in files if file not in first)
    return first + sorted(others, key=lambda file: (not file.name.startswith("model."), file.name))


def loaders(names: Collection[str | None], shipped: str | None) -> dict[str, str]:
    """The Python that loads each of these files that is a model, with the shipped one first."""
    return {name: _LOADERS[name] for name in sorted(_LOADERS, key=lambda name: name != shipped) if name in names}

"""Raw rows go through a model's own library and through Prunery, which shows any setting that we do not follow."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from prunery._export import agree, first_lines
from prunery.errors import InputError
from pruning.data.dataset import Dataset
from pruning.data.files import open_files
from pruning.data.images.source import ImageSource
from pruning.data.preprocessing import Preprocessing, preprocessing_of
from pruning.data.shapes import fits
from pruning.data.source import DecodeContext, Decoded
from pruning.data.text.tokens import TextEncoder
from pruning.data_options import DataOptions
from pruning.graph.batch_axes import as_original
from pruning.graph.network import Network
from pruning.origin.record import Mismatch, Stage

Tensors = Mapping[str, Tensor]
Texts = list[tuple[str, ...]]
"""Each row is a text or a pair."""

_TEXTS = ("A Good film, and the café's 2 BAD ones: 好吗?", "bad", "Is a film good?")
_IMAGE_SIZES = ((901, 587), (433, 701))
_LONG_ROW_MACS = 1e11
"""A text of full length is run through the model only if that takes seconds. Its tokens are compared in any case."""
_PIXEL_ROUNDING = 0.004
"""Of the range of brightness. Beside it, only a shift of one pixel may differ: libraries round a crop differently."""
_SIDE_ROUNDING = 0.07
"""Some processors round each side to a multiple of the model's stride, which only resamples the same picture."""


@dataclass(frozen=True)
class Probe:
    """Raw rows, with what the library made of them."""

    stage: Stage
    rows: Texts | Image.Image
    inputs: Tensors
    outputs: Tensors
    """Empty if the model was not run."""


def text_probes(
    model: nn.Module,
    limit: int,
    tokenize: Callable[[Texts], Tensors],
    run: Callable[[Texts], Any],
    pairs: bool = False,
) -> Iterable[Probe]:
    """Texts of unlike lengths in one batch, and one that is longer than `limit`."""
    batches: list[Texts] = [[(text,) for text in _TEXTS]]
    batches += [list(pairwise(_TEXTS))] if pairs else []
    for rows in batches:
        yield Probe("tokens", rows, tokenize(rows), tensors_of(run(rows)))
    long: Texts = [(" ".join([_TEXTS[2], *islice(cycle(_TEXTS[0].split()), limit), _TEXTS[1]]),)]
    is_quick = limit * sum(weight.numel() for weight in model.parameters()) < _LONG_ROW_MACS and limit <= 1024
    yield Probe("truncation", long, tokenize(long), tensors_of(run(long)) if is_quick else {})


def image_probes(process: Callable[[Image.Image], Tensors], run: Callable[[Tensors], Any]) -> Iterable[Probe]:
    """A wide and a tall image. They are smooth, so that they look alike whichever library resamples them."""
    for place, (width, height) in enumerate(_IMAGE_SIZES):
        x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
        image = Image.fromarray((255 * np.stack([x, y, 1 - x * y], -1)).round().astype(np.uint8))
        inputs = process(image)
        yield Probe("pixels", image, inputs, {} if place else tensors_of(run(inputs)))


def gather(probes: Iterable[Probe], title: str, warnings: list[str]) -> list[Probe]:
    """Run the library. One that fails on plain rows, as a tokenizer that needs boxes does, gives nothing to compare."""
    gathered = []
    try:
        with torch.no_grad():
            for probe in probes:
                gathered.append(probe)
    except MemoryError:
        raise
    except Exception as error:  # Libraries raise nearly every kind.
        warnings.append(f"{title} was not fully compared with its library, which failed: {first_lines(error)}")
    return gathered


def tensors_of(result: Any) -> dict[str, Tensor]:
    """A call's outputs, under the names that they have in the exported graph. Nested ones are left out."""
    named = result if isinstance(result, Mapping) else {"0": result}
    return {name: value for name, value in named.items() if isinstance(value, Tensor)}


def compare(network: Network, probes: Sequence[Probe]) -> Mismatch | None:
    """The first difference. One in the model's outputs comes first, since no form of the data avoids it."""
    for probe in probes:
        if detail := _output_gap(as_original(network), probe):
            return Mismatch(stage="outputs", detail=detail)
    preprocessing = preprocessing_of(network.extras, DataOptions())
    for probe in probes:
        try:
            ours = _our_inputs(network, preprocessing, probe.rows)
        except InputError:
            continue  # A job on such data ends with the same error, and one on arrays does not.
        if detail := _pixel_gap(ours, probe, preprocessing) if probe.stage == "pixels" else _token_gap(ours, probe):
            return Mismatch(stage=probe.stage, detail=detail)
    return None


def _our_inputs(network: Network, preprocessing: Preprocessing, rows: Texts | Image.Image) -> Tensors:
    """By the code that decodes a job's data."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="prunery-probe-")))
        context = DecodeContext(network, DataOptions(), preprocessing, folder)
        if isinstance(rows, Image.Image):
            rows.save(folder / "image.png", compress_level=0)
            decoded = ImageSource(open_files(folder / "image.png", stack), "an image", ["image.png"]).decode(context)
        else:
            decoded = Decoded(title="a text", feeds=TextEncoder(context, "a text").rows(iter(rows)))
        everything = np.arange(decoded.rows)
        inputs = Dataset(folder, decoded, everything, None).batch(everything).inputs
    # A decoder's input comes last, and is not made from the raw row.
    return dict(zip(network.signature.inputs, inputs, strict=False))


def _token_gap(ours: Tensors, probe: Probe) -> str | None:
    # An export for one length is padded further than the library pads.
    used = ours["attention_mask"].any(0) if "attention_mask" in ours else slice(None)
    for name in (name for name in ours if name in probe.inputs):
        got, expected = ours[name][:, used], probe.inputs[name]
        if got.shape != expected.shape:
            return f"{name} has {expected.shape[1]:,} tokens in the library and {got.shape[1]:,} in Prunery"
        if len(places := (got != expected).nonzero()):
            row, at = places[0].tolist()
            shown = [tensor[row, at : at + 6].tolist() for tensor in (expected, got)]
            return (
                f"{name} differs at {len(places):,} of {got.numel():,} places. From token {at} of row {row}, "
                f"it is {shown[0]} in the library and {shown[1]} in Prunery"
            )
    return None


def _pixel_gap(ours: Tensors, probe: Probe, preprocessing: Preprocessing) -> str | None:
    name, got = next(iter(ours.items()))
    expected = probe.inputs[name].float()
    if not np.allclose(got.shape, expected.shape, rtol=_SIDE_ROUNDING, atol=0):
        theirs, own = ("x".join(map(str, pixels.shape[1:])) for pixels in (expected, got))
        return f"{name} is {theirs} in the library and {own} in Prunery"
    got = nn.functional.interpolate(got, expected.shape[2:], mode="bilinear")
    gap = float(((got - expected).abs() * torch.tensor(preprocessing.std or 1).view(-1, 1, 1)).mean())
    if gap > _PIXEL_ROUNDING + 1 / min(got.shape[2:]):
        return f"{name} differs by {gap:.1%} of the range from black to white, on average"
    return None


def _output_gap(network: Network, probe: Probe) -> str | None:
    """The graph is given the library's own inputs, so that nothing but rounding may differ."""
    signature = network.signature
    if not probe.outputs or not all(
        name in probe.inputs and fits(probe.inputs[name].shape[1:], info, signature)
        for name, info in signature.inputs.items()
    ):
        return None
    count = len(probe.inputs[next(iter(signature.inputs))])
    rows = torch.arange(signature.fixed_batch or count) % count
    inputs = {name: probe.inputs[name][rows].to(info.dtype) for name, info in signature.inputs.items()}
    mask = inputs.get("attention_mask")
    try:
        with torch.no_grad():
            outputs = dict(zip(signature.outputs, network(*inputs.values()), strict=True))
    except (RuntimeError, IndexError) as error:
        return f"the exported graph fails on the library's inputs: {first_lines(error)}"
    for name in (name for name in outputs if name in probe.outputs):
        got, expected = outputs[name], probe.outputs[name]
        if signature.fixed_batch and expected.shape[:1] == (count,):
            expected = expected[rows]
        if got.shape != expected.shape:
            return f"the output {name} has the shape {list(expected.shape)} in the library and {list(got.shape)} here"
        # Attention kernels differ in what they leave at the padding.
        if mask is not None and got.ndim > 2 and got.shape[:2] == mask.shape:
            got, expected = got[mask.bool()], expected[mask.bool()]
        if not agree(expected, got):
            gap, largest = (float(values.nan_to_num(0, 0, 0).abs().max()) for values in (got - expected, expected))
            return f"the output {name} differs by up to {gap:.3g}, where its largest value is {largest:.3g}"
    return None

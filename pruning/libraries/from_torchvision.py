"""`torchvision:NAME`, or `torchvision:NAME.WEIGHTS`"""

import inspect
from difflib import get_close_matches

from torchvision import models

from prunery.errors import InputError
from pruning.data.preprocessing import Preprocessing
from pruning.libraries.exporting import LoadedModel, downloading, imagenet_ids, other_images, random_images
from pruning.libraries.parity import gather, image_probes
from pruning.origin.record import Origin


def load(name: str) -> LoadedModel:
    architecture, _, tag = name.partition(".")
    offered = [*models.list_models(models), *models.list_models(models.segmentation)]
    if architecture in models.list_models() and architecture not in offered:
        detail = f"torchvision:{architecture} is not an image classifier or segmenter, which is what loads by name."
        remedy = "Export it with prunery.export, leaving steps such as box decoding and NMS outside the model."
        raise InputError("model_unsupported", detail, remedy)
    if architecture not in offered:
        near = get_close_matches(architecture, offered, n=1)
        remedy = f"Did you mean torchvision:{near[0]}?" if near else "torchvision.models.list_models() lists the names."
        raise InputError("model_not_found", f"torchvision has no model {architecture!r}.", remedy)
    choices = models.get_model_weights(architecture).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        detail = f"torchvision:{architecture} has no weights {tag!r}."
        raise InputError("model_not_found", detail, f"It has {', '.join(choices)}.")
    with downloading(f"torchvision:{name}"):
        model = models.get_model(architecture, weights=weights)
    steps, labels = weights.transforms(), list(weights.meta["categories"])
    resized = steps.resize_size[0]
    crops = hasattr(steps, "crop_size")
    side = steps.crop_size[0] if crops else resized
    preprocessing = Preprocessing(
        size=(side, side if crops else 2 * side),
        resize="crop" if crops else "shortest",
        crop_share=min(side / resized, 1),
        interpolation=steps.interpolation.value,
        mean=steps.mean,
        std=steps.std,
        labels=labels,
        label_ids=imagenet_ids(labels),
    )
    argument, shape = next(iter(inspect.signature(model.forward).parameters)), (3, side, side)
    warnings: list[str] = []
    own_path = image_probes(lambda image: {argument: steps(image)[None]}, lambda inputs: model.eval()(**inputs))
    probes = gather(own_path, f"torchvision:{name}", warnings)
    origin = Origin(library="torchvision", class_name=architecture, warnings=warnings)
    example, other = {argument: random_images(*shape)}, {argument: other_images(*shape)}
    return LoadedModel(model, example, other, preprocessing, origin=origin, probes=probes)

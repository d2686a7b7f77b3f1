"""`timm:NAME`, or a folder that timm's `save_for_hf` wrote."""

import inspect
from difflib import get_close_matches
from typing import Any

import timm
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_model_data_config

from prunery.errors import InputError
from pruning.data.preprocessing import Preprocessing
from pruning.data_options import Resize
from pruning.libraries.exporting import LoadedModel, downloading, loading, other_images, random_images
from pruning.libraries.parity import gather, image_probes
from pruning.libraries.staged import Staged
from pruning.origin.record import Origin

_RESIZES: dict[str, Resize] = {"center": "crop", "squash": "stretch", "border": "pad"}
"""By timm's `crop_mode`."""


def load(name: str) -> LoadedModel:
    tagged = timm.list_pretrained()
    if name not in tagged and name not in {known.partition(".")[0] for known in tagged}:
        near = get_close_matches(name, tagged, n=1)
        remedy = f"Did you mean timm:{near[0]}?" if near else "timm.list_pretrained() lists the names."
        raise InputError("model_not_found", f"timm has no pretrained model {name!r}.", remedy)
    with downloading(f"timm:{name}"):
        model = timm.create_model(name, pretrained=True, exportable=True)
    return _describe(model, f"timm:{name}")


def load_folder(staged: Staged) -> LoadedModel:
    with loading(staged.title):
        return _describe(
            timm.create_model(f"local-dir:{staged.folder}", pretrained=True, exportable=True), staged.title
        )


def preprocessing_for(config: dict[str, Any]) -> Preprocessing:
    """For one of timm's data configs."""
    return Preprocessing(
        size=config["input_size"][1:],
        resize=_RESIZES[config["crop_mode"]],
        crop_share=config["crop_pct"],
        crop_after_stretch=config["crop_mode"] == "squash",
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
    )


def _describe(model: Any, title: str) -> LoadedModel:
    config = resolve_model_data_config(model)
    labels, ids = list(model.pretrained_cfg.get("label_names") or ()), []
    if not labels and (subset := infer_imagenet_subset(model)):
        classes = ImageNetInfo(subset)
        labels, ids = classes.label_descriptions(detailed=False), classes.label_names()
    argument, shape = next(iter(inspect.signature(model.forward).parameters)), config["input_size"]
    transform, mode, warnings = create_transform(**config), {1: "L", 3: "RGB"}.get(shape[0]), list[str]()
    own_path = image_probes(
        lambda image: {argument: transform(image.convert(mode))[None]}, lambda inputs: model.eval()(**inputs)
    )
    probes = gather(own_path, title, warnings) if mode else []
    return LoadedModel(
        model,
        {argument: random_images(*shape)},
        {argument: other_images(*shape)},
        preprocessing_for(config).model_copy(update={"labels": list(map(str, labels)), "label_ids": ids}),
        origin=Origin(library="timm", class_name=model.pretrained_cfg["architecture"], warnings=warnings),
        probes=probes,
    )

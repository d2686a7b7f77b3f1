"""`timm:NAME`"""

import inspect
from difflib import get_close_matches

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

from prunery.errors import InputError
from pruning.data.preprocessing import Preprocessing
from pruning.libraries.exporting import LoadedModel, downloading, other_images, random_images


def load(name: str) -> LoadedModel:
    tagged = timm.list_pretrained()
    if name not in tagged and name not in {known.partition(".")[0] for known in tagged}:
        near = get_close_matches(name, tagged, n=1)
        remedy = f"Did you mean timm:{near[0]}?" if near else "timm.list_pretrained() lists the names."
        raise InputError("model_not_found", f"timm has no pretrained model {name!r}.", remedy)
    with downloading(f"timm:{name}"):
        model = timm.create_model(name, pretrained=True, exportable=True)
    config = resolve_model_data_config(model)
    labels, ids = list(model.pretrained_cfg.get("label_names") or ()), []
    if not labels and (subset := infer_imagenet_subset(model)):
        classes = ImageNetInfo(subset)
        labels, ids = classes.label_descriptions(detailed=False), classes.label_names()
    preprocessing = Preprocessing(
        size=config["input_size"][1:],
        resize="crop" if config["crop_mode"] == "center" else "stretch",
        crop_share=min(config["crop_pct"], 1),
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
        labels=labels,
        label_ids=ids,
    )
    argument, shape = next(iter(inspect.signature(model.forward).parameters)), config["input_size"]
    return LoadedModel(model, {argument: random_images(*shape)}, {argument: other_images(*shape)}, preprocessing)

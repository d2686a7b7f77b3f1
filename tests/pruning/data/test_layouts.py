"""The layouts that labelling tools, competitions and Hugging Face write."""

import io
import json
from dataclasses import replace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from torch import nn

from prunery.errors import InputError
from pruning.data.formats import describe
from tests.pruning.data.networks import carrying, dense_metric, everything, network_of, prepare, prepare_whole, save
from tests.pruning.data.samples import colour_network, pack, picture, text_network
from tests.pruning.tasks.detectors import COCO, YOLO_FILES, fixed_detector, yolo_rows

COLOURS = ["red", "green", "blue"]
PHOTOS = {f"p{number}.png": picture(COLOURS[number % 3]) for number in range(9)}
SCENE, BOXES = YOLO_FILES["images/a.png"], [[1, 4, 12, 12, 20, 0], [0, 18, 10, 30, 18, 0]]


@pytest.fixture(scope="module")
def classifier():
    return carrying(colour_network(), labels=COLOURS)


@pytest.fixture(scope="module")
def detector():
    return fixed_detector(yolo_rows("yolov8"))


@pytest.fixture(scope="module")
def per_pixel():
    return network_of(nn.Conv2d(3, 3, 1), torch.rand(2, 3, 8, 8))


@pytest.fixture
def packed(tmp_path):
    return lambda members: pack(
        {k: v.encode() if isinstance(v, str) else v for k, v in members.items()}, tmp_path / "data.zip"
    )


def under(folder, members=PHOTOS):
    return {f"{folder}/{name}": content for name, content in members.items()}


def table(header, row):
    return header + "".join(f"\n{row.format(n=n, label=n % 3, name=COLOURS[n % 3])}" for n in range(9))


def arrow_table(labels, names=None):
    images = [{"bytes": content, "path": name} for name, content in PHOTOS.items()]
    features = {"info": {"features": {"image": {"_type": "Image"}, "label": {"names": names}}}}
    return pyarrow.table({"image": images, "label": labels}, metadata=names and {"huggingface": json.dumps(features)})


def parquet(rows):
    pyarrow.parquet.write_table(rows, buffer := io.BytesIO())
    return buffer.getvalue()


def arrow_stream(rows):
    with pyarrow.ipc.new_stream(buffer := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows)
    return buffer.getvalue()


LABELLED = {
    "kaggle": under("train_images")
    | under("test_images")
    | {"train.csv": table("image_id,label", "p{n}.png,{label}"), "sample_submission.csv": table("id,label", "p{n},0")},
    "stems and names": under("photos") | {"labels.csv": table("id;breed", "p{n};{name}")},
    "no header": PHOTOS | {"list.tsv": table("", "p{n}.png\t{name}")},
    "windows paths": under("img") | {"labels.csv": table(",path,class", "{n},C:\\data\\img\\p{n}.png,{label}")},
    "imagefolder": under("train")
    | {"train/metadata.jsonl": table("", '{{"file_name": "p{n}.png", "label": {label}}}')},
    "hub parquet": {"data/train-00000-of-00001.parquet": parquet(arrow_table([0, 1, 2] * 3)), "README.md": "Colours"},
    "hub parquet with names": {"train.parquet": parquet(arrow_table([2, 1, 0] * 3, COLOURS[::-1]))},
    "save_to_disk": {
        "dataset_dict.json": '{"splits": ["train"]}',
        "train/state.json": '{\n"_data_files": []}',
        "train/dataset_info.json": '{\n"features": {}}',
        "train/data-00000-of-00001.arrow": arrow_stream(arrow_table([0, 1, 2] * 3)),
    },
}


@pytest.mark.parametrize("layout", LABELLED)
def test_a_table_labels_the_pictures(classifier, packed, layout):
    splits = prepare_whole(classifier, path := packed(LABELLED[layout]))
    assert (splits.task.name, dense_metric(classifier, splits)) == ("classification", 100)
    assert len(splits.train) == describe(path)["rows"] == 9


def test_a_table_may_give_pictures_numbers_to_regress(packed):
    network = network_of(nn.Sequential(nn.Conv2d(3, 1, 8), nn.Flatten()), torch.rand(2, 3, 8, 8))
    splits = prepare_whole(network, packed(PHOTOS | {"ages.csv": table("file,age", "p{n}.png,{n}.5") + "\nlost.png,1"}))
    assert everything(splits.train).target.flatten().tolist() == [n + 0.5 for n in range(9)]
    assert any("missing: 'lost.png'" in warning for warning in splits.warnings)


def test_hidden_test_labels_are_no_labels(classifier, packed):
    members = {"train.parquet": parquet(arrow_table([0, 1, 2] * 3)), "test.parquet": parquet(arrow_table([-1] * 9))}
    assert "data.zip/test.parquet has no labels and was not used." in prepare(classifier, packed(members)).warnings


def test_a_parquet_column_may_hold_masks(per_pixel, packed):
    rows = arrow_table([{"bytes": picture(np.eye(8, dtype=np.uint8))}] * 9)
    splits = prepare_whole(per_pixel, packed({"train.parquet": parquet(rows)}))
    assert (splits.task.name, everything(splits.train).target[8].tolist()) == ("segmentation", np.eye(8).tolist())


@pytest.mark.parametrize(
    "labels",
    [
        {"boxes.csv": table("filename,class,xmin,ymin", "p{n}.png,{name},1,2")},
        {"votes.csv": table("file,ann,bo", "p{n}.png,{name},{label}")},
        {"annotations.xml": '<annotations><image name="p0.png"><box label="red"/></image></annotations>'},
        {"p0.json": '{"shapes": []}'},
        {"list.txt": table("", "p{n}.png {label}")},
    ],
)
def test_unread_labels_stop_the_job_unless_agreement_is_asked_for(classifier, packed, labels):
    with pytest.raises(InputError, match="set the task to agreement") as refusal:
        prepare(classifier, path := packed(PHOTOS | labels))
    assert refusal.value.code == "labels_unread"
    assert prepare(classifier, path, task="agreement").task.name == "agreement"


@pytest.mark.parametrize(
    "notes", [{"credits.csv": table("file,caption", "p{n}.png,Photo {n}")}, {"log.csv": 'a,"b\n'}, {"p0.json": "{}"}]
)
def test_other_files_beside_unlabelled_pictures_do_no_harm(classifier, packed, notes):
    assert prepare(classifier, packed(PHOTOS | notes)).task.name == "agreement"


def voc(difficult=0):
    box = "<object><name>{}</name><difficult>{}</difficult><bndbox>{}</bndbox></object>"
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    cat, dog = (
        box.format("cat", 0, corners.format(8, 8, 24, 24)),
        box.format("dog", difficult, corners.format(36, 4, 60, 20)),
    )
    return f"<annotation><size><width>64</width><height>32</height></size>{cat}{dog}</annotation>"


POSES = "0 0.25 0.5 0.25 0.5 0.2 0.4{0} 0.3 0.7{0}\n1 0.75 0.375 0.375 0.5 0.6 0.2{0} 0.9 0.5{0}\n"
SCENES = {
    "voc": {"VOC2007/JPEGImages/a.png": SCENE, "VOC2007/Annotations/a.xml": voc()},
    "voc beside the images": {"a.png": SCENE, "a.xml": voc().encode("utf-16")},
    "pose with kpt_shape": YOLO_FILES
    | {"labels/a.txt": POSES.format(""), "d.yaml": "names: [cat, dog]\nkpt_shape: [2, 2]"},
    "pose": YOLO_FILES | {"labels/a.txt": POSES.format("")},
    "pose with visibility": YOLO_FILES | {"labels/a.txt": POSES.format(" 2")},
}


@pytest.mark.parametrize("layout", SCENES)
def test_every_layout_gives_the_same_boxes(detector, packed, layout):
    assert everything(prepare_whole(detector, packed(SCENES[layout])).test).target.tolist() == [BOXES]


def test_small_rotated_boxes_are_not_taken_for_poses(detector, packed):
    members = YOLO_FILES | {"labels/a.txt": "0 .5 .5 .625 .5 .625 .625 .5 .625"}
    assert everything(prepare_whole(detector, packed(members)).test).target.tolist() == [[[1, 16, 16, 20, 18, 0]]]


def test_voc_has_splits_difficult_objects_and_masks_for_a_segmenter(detector, per_pixel, packed):
    members = {f"JPEGImages/{stem}.png": SCENE for stem in "abcd"} | {
        f"Annotations/{stem}.xml": voc(1) for stem in "abcd"
    }
    members |= {f"SegmentationClass/{stem}.png": picture(np.ones((32, 64), np.uint8)) for stem in "abcd"}
    members |= under("ImageSets/Main", {"trainval.txt": "a\nb\nc\n", "val.txt": "c\n", "test.txt": "d\n"})
    splits = prepare(detector, path := packed(members))
    assert [len(split) for split in (splits.train, splits.validation, splits.test)] == [2, 1, 1]
    assert everything(splits.test).target[0, :, 5].tolist() == [0, 1]
    assert prepare_whole(per_pixel, path).task.name == "segmentation"


@pytest.mark.parametrize("xml", [voc().replace("<xmin>8", "<xmin>left"), '<!DOCTYPE a [<!ENTITY b "c">]>' + voc()])
def test_a_bad_voc_file_is_named(detector, packed, xml):
    with pytest.raises(InputError, match=r"a\.xml is not a valid VOC file"):
        prepare(detector, packed({"a.png": SCENE, "a.xml": xml}))


def test_roboflows_parent_category_is_not_a_class(detector, packed):
    kinds = [{"id": 0, "name": "pets", "supercategory": "none"}]
    kinds += [{"id": 1, "name": "dog", "supercategory": "pets"}, {"id": 2, "name": "cat", "supercategory": "pets"}]
    boxes = [box | {"category_id": 19 - box["category_id"]} for box in COCO["annotations"]]
    coco = json.dumps(COCO | {"categories": kinds, "annotations": boxes})
    splits = prepare_whole(replace(detector, extras={}), packed({"a.png": SCENE, "_annotations.coco.json": coco}))
    assert everything(splits.test).target.tolist() == [BOXES]


@pytest.mark.parametrize("names", [("yes", "no"), ("010", "1.50"), ("2024-01-01", "off")])
@pytest.mark.parametrize("form", ["names: [{}, {}]", "names:\n  0: {}\n  1: {}"])
def test_names_in_data_yaml_are_as_typed(detector, packed, names, form):
    path = packed(YOLO_FILES | {"data.yaml": form.format(*names)})
    assert everything(prepare_whole(carrying(detector, labels=names[::-1]), path).test).target.tolist() == [BOXES]


@pytest.mark.parametrize(
    "paths",
    [
        "train: day/images\nval: night/images\ntest: test/images",
        "train: ../day/images\nval: ../night/images\ntest: ../gone/images",
        "path: ../datasets/pets\ntrain: [day/images]\nval: night.txt\ntest:",
        "train: C:\\pets\\day\\images\\\nval: /home/ann/pets/night/images",
    ],
)
def test_the_splits_in_data_yaml_are_followed(detector, packed, paths):
    members = {"data.yaml": f"{paths}\nnames: [cat, dog]", "night.txt": "./night/images/0.png\nnight/images/1.png\n"}
    for folder, count in ("day", 3), ("night", 2), ("test", 1):
        members |= {f"{folder}/images/{n}.png": SCENE for n in range(count)}
        members |= {f"{folder}/labels/{n}.txt": YOLO_FILES["labels/a.txt"] for n in range(count)}
    assert describe(packed(members))["splits"] == {"train": 3, "validation": 2, "test": 1}


@pytest.mark.parametrize(
    ("dtype", "low", "high", "kind"),
    [
        (np.uint16, 0, 4095, "PNG"),
        (np.uint16, 0, 16383, "TIFF"),
        (np.float32, 0, 1, "TIFF"),
        (np.float32, 0, 255, "TIFF"),
        (np.float32, -1000, 3000, "TIFF"),
        (np.int32, 0, 255, "TIFF"),
        (np.int32, 0, 2**31 - 1, "TIFF"),
    ],
)
def test_deep_pictures_keep_their_range_and_their_differences(classifier, packed, dtype, low, high, kind):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    members = {f"{n}.{kind}": picture((low + (high - low) * ramp / n).astype(dtype), kind=kind) for n in (1, 2)}
    pixels = everything(prepare_whole(classifier, packed(members)).train).inputs[0][:, 0]
    np.testing.assert_allclose(pixels, [ramp, ramp / 2], atol=0.01)


def test_the_range_can_be_set(classifier, packed):
    path = packed({"a.png": picture(np.full((8, 8), 1000, np.uint16))})
    assert everything(prepare_whole(classifier, path, pixel_range=[0, 5000]).train).inputs[0].mean() == pytest.approx(
        0.2
    )


def decoded_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*/column*.bin"))


def test_token_arrays_are_stored_no_wider_than_their_values(tmp_path):
    ids = np.arange(1600).reshape(100, 16) % 256
    path = save(tmp_path / "a.npz", input_ids=ids, attention_mask=ids > 9, y=np.arange(100) % 2)
    batch = everything(prepare_whole(text_network(), path).train)
    assert (batch.inputs[0].tolist(), batch.inputs[1].tolist()) == (ids.tolist(), (ids > 9).tolist())
    assert decoded_bytes(tmp_path) == 2 * 1600 + 100


def test_small_images_are_stored_small_and_enlarged_as_files_are(classifier, packed, tmp_path):
    x, network = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3), np.uint8), carrying(classifier, size=(8, 8))
    from_arrays = everything(prepare_whole(network, save(tmp_path / "a.npz", x=x)).train)
    assert decoded_bytes(tmp_path) == x.nbytes
    from_files = everything(prepare_whole(network, packed({f"{n}.png": picture(x[n]) for n in range(3)})).train)
    assert torch.equal(from_arrays.inputs[0], from_files.inputs[0]) and torch.equal(
        from_arrays.extents, from_files.extents
    )

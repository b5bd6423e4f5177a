import json
import random
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image

from tests.support.field_scores import coco_scores
from tests.support.generators import write_rows
from tests.support.models import detector
from tests.support.reports import Report

CLASSES = ["motorbike", "unknown to the data", "Hot_Dog", "cat"]
CATEGORIES = {0: (4, "motorcycle"), 2: (58, "hot dog"), 3: (17, "cat")}
"""The data's id and name for each class."""


def scene(folder, seed=0, images=8):
    """Save images with crowds, without boxes and with equal scores. Return the params, COCO's JSON and its metrics."""
    rng, found, results = random.Random(seed), [], []
    document = {"images": [], "annotations": [], "categories": [{"id": k, "name": n} for k, n in CATEGORIES.values()]}
    (folder / "val2017").mkdir()
    for number, key in enumerate(rng.sample(range(100), images)):
        Image.new("RGB", (64, 48), (number, 0, 0)).save(folder / f"val2017/{key}.png")
        document["images"].append({"id": key, "file_name": f"{key}.png", "width": 64, "height": 48})
        boxes = []
        for _ in range(number % 4 * 2):
            box, index = (
                [rng.randrange(20), rng.randrange(20), rng.randint(8, 28), rng.randint(8, 28)],
                rng.choice([0, 2, 3]),
            )
            own = {"image_id": key, "category_id": CATEGORIES[index][0], "bbox": box, "area": box[2] * box[3]}
            document["annotations"].append(
                own | {"id": len(document["annotations"]) + 1, "iscrowd": int(rng.random() < 0.2)}
            )
            boxes += [([each + rng.randint(-2, 2) for each in box], index) for _ in range(rng.randrange(3))]
        boxes += [([rng.randrange(30), 5, 12, 12], rng.choice([1, 3, 3, 3])) for _ in range(160 if number == 2 else 1)]
        found.append([[x, y, x + w, y + h, rng.randint(1, 9) / 10, index] for (x, y, w, h), index in boxes])
        results += [
            {"image_id": key, "category_id": CATEGORIES[index][0], "bbox": box, "score": row[4]}
            for (box, index), row in zip(boxes, found[-1], strict=True)
            if index in CATEGORIES
        ]
    (file := folder / "annotations/instances_val2017.json").parent.mkdir()
    file.write_text(json.dumps(document, indent=1))
    params = {"model": "python:detector:Told", "code": detector.__file__, "model_args": {"found": found}}
    params |= {"task": "object-detection", "classes": CLASSES, "data": str(file), "batch_size": 2}
    return params, document, pytest.approx(coco_scores(json.loads(file.read_text()), results), abs=1e-12)


def as_table(folder, document, corners=False):
    rows = []
    for image in document["images"]:
        own = [each for each in document["annotations"] if each["image_id"] == image["id"]]
        boxes = [[x, y, w + x * corners, h + y * corners] for x, y, w, h in (each["bbox"] for each in own)]
        objects = {"bbox": boxes, "category": [dict(CATEGORIES.values())[each["category_id"]] for each in own]}
        objects["iscrowd"] = [each["iscrowd"] for each in own]
        rows.append({"image_id": image["id"], "file_name": image["file_name"], "objects": objects})
    write_rows(folder / "val2017/metadata.jsonl", rows)
    return str(folder / "val2017")


@pytest.mark.parametrize("seed", range(5))
def test_crowds_empty_images_ties_and_ids_count_as_in_pycocotools(ranks, tmp_path, seed):
    params, _, expected = scene(tmp_path, seed)
    ended = ranks.succeed("evaluate", **params)
    assert (ended.result["metrics"], ended.result["samples"], ended.result["warnings"]) == (expected, 8, [])
    report = Report(ended.report)
    assert len(report.images["Worst mistakes"]) == sum(not row["correct"] for row in ended.predictions()) > 0
    assert {row[0] for row in report.rows["By category"][1:]} == {"motorcycle", "hot dog", "cat"}


def test_images_may_lie_anywhere(ranks, tmp_path):
    params, _, expected = scene(tmp_path)
    (tmp_path / "val2017").rename(tmp_path / "photos")
    assert "give their folder as `task_args.images`" in ranks.refuse("evaluate", **params)
    assert (
        ranks.succeed("evaluate", **params, task_args={"images": str(tmp_path / "photos")}).result["metrics"]
        == expected
    )
    Path(params["data"]).rename(tmp_path / "photos/_annotations.coco.json")
    result = ranks.succeed("evaluate", **params | {"data": str(tmp_path / "photos")}).result
    assert (result["metrics"], result["warnings"]) == (expected, [])


def test_a_table_gives_the_same_and_corners_are_not_taken_for_sizes(ranks, tmp_path):
    params, document, expected = scene(tmp_path)
    params["data"] = as_table(tmp_path, document)
    assert ranks.succeed("evaluate", **params).result["metrics"] == expected
    as_table(tmp_path, document, corners=True)
    assert ranks.succeed("evaluate", **params, task_args={"box_format": "xyxy"}).result["metrics"] == expected
    for each in document["annotations"]:
        each["bbox"][:2] = 35, 20
    as_table(tmp_path, document, corners=True)
    assert "check `task_args.box_format`" in ranks.refuse("evaluate", **params)


def test_categories_that_the_model_lacks_are_missed_unless_they_are_mapped(ranks, tmp_path):
    params, _, expected = scene(tmp_path)
    assert "give the names of its classes in `classes`" in ranks.refuse("evaluate", **params | {"classes": None})
    params["classes"] = [*CLASSES[:3], "kitten"]
    result = ranks.succeed("evaluate", **params).result
    assert (result["metrics"] != expected, "The model has no ['cat']" in result["warnings"][0]) == (True, True)
    assert ranks.succeed("evaluate", **params, label_map={"cat": "kitten"}).result["metrics"] == expected


def test_a_torchvision_detector_gives_its_own_boxes(ranks, tmp_path):
    settings = {"num_classes": 3, "score_thresh": 0.0, "detections_per_img": 5}
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, **settings).eval()
    torch.save(model.state_dict(), tmp_path / "weights")
    (tmp_path / "photos").mkdir()
    (image := Image.effect_noise((40, 30), 60).convert("RGB")).save(tmp_path / "photos/a.png")
    params = {
        "model": "torchvision:ssdlite320_mobilenet_v3_large",
        "model_args": settings,
        "weights": str(tmp_path / "weights"),
    }
    [row] = ranks.succeed("predict", **params, task="object-detection", data=str(tmp_path / "photos")).predictions()
    [expected] = model([torchvision.transforms.functional.to_tensor(image)])
    boxes = torchvision.ops.box_convert(expected["boxes"], "xyxy", "xywh").tolist()
    assert [each["bbox"] for each in row["objects"]] == [pytest.approx(each, abs=1e-3) for each in boxes]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: own["annotations"][0].update(image_id=777), "has the unknown image_id 777"),
        (lambda own: own["annotations"][0].pop("bbox"), "an entry lacks 'bbox'"),
        (lambda own: own["annotations"][0].update(bbox=[1, 2, 3]), "a `bbox` of four numbers"),
        (lambda own: own["images"].append(own["images"][0]), "two images have the id"),
        (lambda own: own["images"][0].update(width=128), "its size is (64, 48), but its boxes are for (128, 48)"),
        (lambda own: [each.update(bbox=[0.1] * 4) for each in own["annotations"]], "give them in pixels"),
    ],
)
def test_bad_annotations_are_named(ranks, tmp_path, change, message):
    params, document, _ = scene(tmp_path, images=2)
    change(document)
    Path(params["data"]).write_text(json.dumps(document))
    assert message in ranks.refuse("evaluate", **params)

"""The options of a caller that has a face recogniser: bytes, boxes, roi and face_policy."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastk as package
from fastk import Predictor
from fastk.errors import UserError
from fastk.runtime.common.files import hash_file
from fastk.runtime.faces.detector_types import register_detector
from fastk.runtime.faces.detectors import Face
from fastk.runtime.live.monitor import Monitor
from fastk.runtime.media.images import ImageReader
from fastk.runtime.prediction.selection import FaceSelection
from support.patch_detector import Patches
from support.scenes import draw_scene, parse_predictions
from support.training import write_image, write_video

PERSON, PORTRAIT = (True, 10, 20, 60), (False, 100, 30, 40)
ATTACK, BYSTANDER = (False, 10, 20, 60), (True, 100, 30, 40)
LARGE_BOX, SMALL_BOX, EMPTY_BOX = (10, 20, 60, 60), (100, 30, 40, 40), (75, 0, 20, 20)
LEFT_HALF, RIGHT_HALF = (0, 0, 0.5, 1), (0.5, 0, 0.5, 1)
DETECTOR_KEY = "protocol.crop.detector.type"


@register_detector
class LargePatches(Patches):
    """Misses a face under a fifth of the image's width. Its landmarks are on the diagonal."""

    def detect(self, image):
        boxes = [face.box for face in super().detect(image) if 5 * face.box[2] > image.shape[1]]
        return [Face(box, box[:2] + np.linspace([0, 0], box[2:], 5)) for box in boxes]


@pytest.fixture(scope="module")
def predictor(scene_export):
    return Predictor(scene_export)


@pytest.fixture(scope="module")
def largest_predictor(scene_export):
    return Predictor(scene_export, face_policy="largest")


def list_labels(prediction):
    return [face.label for face in prediction.faces]


@pytest.mark.parametrize("name", ["a.png", "a.avi"])
def test_bytes_and_file_objects_match_the_path(predictor, name):
    frames = [draw_scene(PERSON, seed=seed) for seed in range(30)]
    path = write_image(Path(name), frames[0]) if "png" in name else write_video(Path(name), frames)
    expected, content = predictor(path), path.read_bytes()
    assert expected.live

    class Unseekable(io.BytesIO):
        def seekable(self):
            return False

    with path.open("rb") as file:
        file.seek(5)
        for source in (content, bytearray(content), memoryview(content), file, Unseekable(content)):
            actual = predictor(source)
            assert (actual.path, actual.label, actual.faces) == (None, "live", expected.faces)
        assert file.tell() == 5
    with pytest.raises(UserError, match="closed"):
        predictor(file)
    assert (predictor.draw(content, expected) == predictor.draw(path, expected)).all()
    assert [item.label for item in predictor([content, b"no image"])] == ["live", "error"]


@pytest.mark.parametrize(
    "box", [(0, 5, 85, 90), (25, 35, 30, 30), (16, 26, 60, 60), np.float32([4.5, 10, 70, 80.5])]
)
def test_score_does_not_depend_on_the_box_style(predictor, box):
    expected = predictor(draw_scene(PERSON), "rgb")
    assert expected.live
    assert predictor(draw_scene(PERSON, PORTRAIT), "rgb", boxes=[box]) == expected


@pytest.mark.parametrize(
    ("boxes", "label", "face_labels"),
    [
        ([SMALL_BOX, LARGE_BOX], "retry", ["spoof", "live"]),
        ([LARGE_BOX, SMALL_BOX], "retry", ["live", "spoof"]),
        ([SMALL_BOX], "spoof", ["spoof"]),
        ([LARGE_BOX, LARGE_BOX], "live", ["live", "live"]),
        ([EMPTY_BOX], "no_face", ["no_face"]),
        ([EMPTY_BOX, LARGE_BOX], "retry", ["no_face", "live"]),
        ([(35, 45, 10, 10)], "no_face", ["no_face"]),  # a part of the live face
        ([(-900, 0, 60, 60)], "no_face", ["no_face"]),
        ([], "no_face", []),
    ],
)
def test_faces_follow_the_order_of_boxes(predictor, boxes, label, face_labels):
    image = draw_scene(PERSON, PORTRAIT)
    prediction = predictor(image, "rgb", boxes=boxes)
    assert (prediction.label, list_labels(prediction)) == (label, face_labels)
    assert [face.box for face in prediction.faces] == boxes
    assert predictor.draw(image, prediction, "rgb").shape == image.shape


@pytest.mark.parametrize("is_first_live", [True, False])
def test_box_that_matches_two_faces_needs_both_live(scene_export, monkeypatch, is_first_live):
    faces = [Face(np.array([0.0, 20, 60, 60])), Face(np.array([60.0, 20, 60, 60]))]
    monkeypatch.setattr(Patches, "detect", lambda *_: faces)
    image = draw_scene((is_first_live, 0, 20, 60), (not is_first_live, 60, 20, 60))
    assert Predictor(scene_export)(image, "rgb", boxes=[(10, 0, 100, 96)]).label == "spoof"


def test_face_that_the_whole_frame_search_misses_is_found_in_its_box(scene_export):
    predictor = Predictor(scene_export, overrides={DETECTOR_KEY: "LargePatches"})
    image = draw_scene((True, 100, 40, 28))
    assert predictor(image, "rgb").label == "no_face"
    tight, loose = (
        predictor(image, "rgb", boxes=[box]) for box in [(106, 46, 16, 16), (94, 34, 40, 40)]
    )
    assert tight == loose
    assert tight.faces[0].box == (100, 40, 28, 28)
    assert tight.faces[0].landmarks == ((100, 40), (107, 47), (114, 54), (121, 61), (128, 68))


def test_each_box_is_held_to_the_quality_limits(scene_export):
    predictor = Predictor(scene_export, overrides={"limits": {"too_small": 50}})
    prediction = predictor(draw_scene(PERSON, BYSTANDER), "rgb", boxes=[SMALL_BOX, LARGE_BOX])
    assert [face.reason for face in prediction.faces] == ["too_small", None]
    assert prediction.label == "retry"


def test_boxes_keep_the_retry_reason_of_the_capture(predictor, monkeypatch):
    blank_image = draw_scene()
    blank_image[20:80, 10:70] = 50
    assert predictor(blank_image, "rgb", boxes=[LARGE_BOX]).reason == "too_dark"
    monkeypatch.setattr(ImageReader, "is_truncated", True)  # as a video cut to one frame is
    prediction = predictor(write_image(Path("a.png"), draw_scene(PERSON)), boxes=[LARGE_BOX])
    assert (prediction.label, prediction.reason) == ("retry", "too_short")


def test_boxes_are_refused_where_they_cannot_apply(predictor, scene_export):
    image = draw_scene(PERSON)
    with pytest.raises(UserError, match="one image"):
        predictor([image], "rgb", boxes=[LARGE_BOX])
    assert "one image" in predictor(write_video(Path("a.avi"), [image] * 3), boxes=[]).error
    with pytest.raises(UserError, match="WholeImage"):
        Predictor(scene_export, overrides={DETECTOR_KEY: "WholeImage"})(image, "rgb", [LARGE_BOX])


@pytest.mark.parametrize(
    "options",
    [
        {"roi": (0, 0, 320, 240)},
        {"roi": (0.5, 0, 0.6, 1)},
        {"roi": (0, 0, 0, 1)},
        {"roi": "0,0,1,1"},
        {"face_policy": "biggest"},
        {"boxes": LARGE_BOX},
        {"boxes": [(0.1, 0.1, 0.5, 0.5)]},
        {"boxes": [(0, 0, np.nan, 5)]},
        {"boxes": [LARGE_BOX] * 65},
    ],
)
def test_invalid_option_is_named(options):
    with pytest.raises(UserError, match=f"^{next(iter(options))} "):
        FaceSelection().replace_options(**options)


@given(st.lists(st.lists(st.integers(-200, 200) | st.floats() | st.none(), min_size=3, max_size=4)))
def test_no_box_is_live_in_a_frame_of_attacks(predictor, boxes):
    try:
        prediction = predictor(draw_scene(ATTACK, PORTRAIT), "rgb", boxes=boxes)
    except UserError:
        return
    assert len(prediction.faces) == len(boxes)
    assert prediction.label in ("spoof", "no_face")


def test_roi_ignores_faces_outside_it(predictor, scene_export):
    image = draw_scene(PERSON, PORTRAIT)
    left, right = (Predictor(scene_export, roi=roi) for roi in (LEFT_HALF, RIGHT_HALF))
    assert predictor(image, "rgb").reason == "several_faces"
    assert left(image, "rgb") == predictor(draw_scene(PERSON), "rgb")
    assert right(image, "rgb").label == "spoof"
    assert right(draw_scene(PERSON), "rgb").label == "no_face"
    with_boxes = left(image, "rgb", boxes=[SMALL_BOX, LARGE_BOX])
    assert (with_boxes.label, list_labels(with_boxes)) == ("live", ["no_face", "live"])
    assert right(image, "rgb", boxes=[LARGE_BOX]).label == "no_face"


def test_largest_policy_takes_the_label_of_the_first_face(largest_predictor):
    prediction = largest_predictor(draw_scene(PERSON, PORTRAIT), "rgb")
    assert (prediction.label, list_labels(prediction)) == ("live", ["live", "spoof"])
    assert [face.ignored for face in prediction.faces] == [False, True]
    assert largest_predictor(draw_scene(ATTACK, BYSTANDER), "rgb").label == "spoof"


def test_largest_face_may_come_from_the_pass_for_small_faces(largest_predictor, monkeypatch):
    small_face, large_face = (Face(np.array(box, float)) for box in (SMALL_BOX, LARGE_BOX))
    monkeypatch.setattr(Patches, "detect", lambda *_: [small_face])
    monkeypatch.setattr(Patches, "detect_small", lambda *_: [large_face], raising=False)
    prediction = largest_predictor(draw_scene(ATTACK, BYSTANDER), "rgb")
    assert (prediction.label, prediction.faces[0].box) == ("spoof", LARGE_BOX)


def test_largest_policy_needs_the_first_and_the_largest_box_live(largest_predictor):
    def predict_label(faces, *boxes):
        return largest_predictor(draw_scene(*faces), "rgb", boxes=boxes).label

    assert predict_label([PERSON, PORTRAIT], LARGE_BOX, SMALL_BOX) == "live"
    assert predict_label([PERSON, PORTRAIT], SMALL_BOX, LARGE_BOX) == "spoof"
    assert predict_label([ATTACK, BYSTANDER], SMALL_BOX, LARGE_BOX) == "retry"


@pytest.mark.parametrize(
    ("attack_frames", "label"), [((), "live"), (range(16, 24), "spoof"), ([0], "spoof")]
)
def test_largest_policy_rejects_a_clip_whose_attack_is_the_largest_at_times(
    largest_predictor, attack_frames, label
):
    frames = [
        draw_scene(PERSON, (False, 88, 16, 68 if index in attack_frames else 48))
        for index in range(24)
    ]
    assert largest_predictor(write_video(Path("a.avi"), frames)).label == label


def test_monitor_withdraws_live_once_another_face_is_the_largest(largest_predictor):
    monitor, live_counts = Monitor(largest_predictor.threshold, 1), []
    for index in range(14):
        portrait = (False, 85, 10, 70) if index >= 10 else PORTRAIT
        image = draw_scene(PERSON, portrait, seed=index)
        scores = largest_predictor.batch_scorer.score_source(image, keep_image=True)
        monitor.add_frame(scores, index / 10, index / 10)
        live_counts.append(sum(map(bool, monitor.get_faces(index / 10))))
    assert live_counts[5:] == [1] * 5 + [0] * 4


@pytest.mark.parametrize("options", [["--roi", "0,0,0.5,1"], ["--face-policy", "largest"]])
def test_commands_take_the_options(fastk, scene_export, predictor, options):
    frames = [draw_scene(PERSON, PORTRAIT, seed=seed) for seed in range(25)]
    photo, video = write_image(Path("a.png"), frames[0]), write_video(Path("a.avi"), frames)
    (record,) = parse_predictions(fastk("predict", scene_export, *options, photo, "--json"))
    assert (record["label"], record["model_id"]) == ("live", predictor.model_id)
    events = parse_predictions(fastk("watch", scene_export, video, *options, "--json"))
    assert {event.get("label") for event in events} == {"live", "no_face", None}


def test_pickle_keeps_the_options(scene_export):
    predictor = Predictor(scene_export, roi=LEFT_HALF, face_policy="largest", device="cpu")
    assert pickle.loads(pickle.dumps(predictor)).face_selection == FaceSelection(
        LEFT_HALF, "largest"
    )
    with pytest.raises(UserError, match="its own roi"):
        package.watch(predictor, write_video(Path("a.avi"), [draw_scene()]), roi=RIGHT_HALF)


def test_unavailable_device_is_refused(scene_export, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UserError, match="onnxruntime-gpu"):
        Predictor(scene_export, device="cuda")


def test_model_id_follows_the_weights_and_the_crop(predictor, scene_export):
    copy = shutil.copytree(scene_export, "copy")
    assert Predictor(copy, threshold=9).model_id == predictor.model_id
    assert Predictor(copy, overrides={"protocol.crop.margin": 1}).model_id != predictor.model_id
    settings = json.loads(Path(copy, "export.json").read_text())
    with Path(copy, "model.onnx").open("ab") as file:
        file.write(b"\x32\x01a")  # the protobuf field doc_string
    settings["sha256"]["model.onnx"] = hash_file(Path(copy, "model.onnx"))
    Path(copy, "export.json").write_text(json.dumps(settings))
    assert Predictor(copy).model_id != predictor.model_id


def test_model_id_of_a_run_does_not_depend_on_its_directory(predictor, scene_export):
    run = scene_export.with_name("run")
    model_ids = {Predictor(path).model_id for path in (run, shutil.copytree(run, "copy"))}
    assert len(model_ids) == 1
    assert predictor.model_id not in model_ids


@pytest.mark.parametrize(
    ("options", "label"),
    [({}, "retry"), ({"face_policy": "largest"}, "live"), ({"roi": (0, 0.3, 1, 0.4)}, "live")],
)
def test_face_on_a_removed_bar_counts(scene_export, options, label):
    overrides = {"protocol.crop.remove_overlays": True}
    predictor = Predictor(scene_export, overrides=overrides, **options)
    scene = np.tile(draw_scene(), (1, 3, 1)) + np.uint8([28, 14, 24])
    scene[:, :160] = np.maximum(scene[:, :160], draw_scene(PERSON))
    scene += np.random.default_rng(0).integers(3, size=scene.shape, dtype=np.uint8)
    scene[:, 240:, 0] = 14  # two colours, so that the scene is no overlay
    image = np.pad(scene, [(96, 96), (0, 0), (0, 0)])
    assert predictor(image, "rgb").live
    image[:96, :160] = draw_scene(BYSTANDER)
    assert predictor.batch_scorer.cropper.get_picture(image).offset == (0, 96)
    assert predictor(image, "rgb").label == label

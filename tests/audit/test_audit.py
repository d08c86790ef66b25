"""`fastk audit` reports each defect injected into clean data, and nothing else."""

import json
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fastk.registry import FACE_DETECTORS
from fastk.runtime.faces.detectors import Face
from support.training import write_image, write_video

DETECTOR = ["--cfg-options", "protocol.crop.detector.type=WhiteSquare"]


@FACE_DETECTORS.register_module()
class WhiteSquare:
    def detect(self, image):
        box = np.array(cv2.boundingRect((image.min(axis=2) > 235).astype(np.uint8)))
        return [Face(box)] if box[2] else []


def draw_scene(rng, size=(64, 64), face=12, light=0):
    image = cv2.resize(rng.uniform(20, 130, (8, 8, 3)), size) + light
    left, top = rng.integers(0, 36, 2)
    image[top : top + face, left : left + face] = 255
    return image.astype(np.uint8)


def write_data(groups=("train", "test"), spoof=None, suffix=".png", root="data"):
    """Writes 12 files per class and group. `spoof` and `suffix` apply to the first's attacks."""
    rng = np.random.default_rng(0)
    for group, label, i in product(groups, ("live", "spoof"), range(12)):
        has_defect = (group, label) == (groups[0], "spoof")
        path = Path(root, group, label, f"{group}{i % 3}", f"{i}{suffix if has_defect else '.png'}")
        scene_options = spoof if has_defect and spoof else {}
        write_image(path, draw_scene(rng, **scene_options))
    return Path(root).absolute()


@pytest.fixture
def audit(fastk):
    def run_audit(*arguments):
        result = fastk("audit", *arguments, "--json", *DETECTOR)
        assert result.code == 0, result.err
        report = json.loads(result.out, parse_constant=pytest.fail)
        return report | {"findings": {finding["check"]: finding for finding in report["findings"]}}

    return run_audit


def test_clean_data_has_counts_and_no_findings(audit, fastk):
    report = audit(data := write_data())
    assert report["findings"] == {}
    assert [(count["side"], count["live"], count["spoof"]) for count in report["counts"]] == [
        ("train", 12, 12),
        ("test", 12, 12),
    ]
    assert report["counts"][1]["subjects"] == {f"test{i}": dict(live=4, spoof=4) for i in range(3)}
    assert (
        "No warnings. Leaks were looked for between splits." in fastk("audit", data, *DETECTOR).out
    )


TRANSFORMS = {
    "jpeg": lambda image: cv2.imdecode(cv2.imencode(".jpg", image, [1, 50])[1], cv2.IMREAD_COLOR),
    "smaller": lambda image: cv2.resize(image, (48, 48), interpolation=cv2.INTER_AREA),
    "mirrored": lambda image: image[:, ::-1],
    "darker": lambda image: (image * 0.95).astype(np.uint8),
}


@pytest.mark.parametrize("groups", [("train", "test"), ("door", "kiosk")])
@pytest.mark.parametrize("change", [None, *TRANSFORMS])
def test_duplicate_across_groups_is_reported(audit, fastk, groups, change):
    data = write_data(groups)
    first, second = (data / group / "live" / f"{group}0" / "0.png" for group in groups)
    if change:
        cv2.imwrite(second, TRANSFORMS[change](cv2.imread(first)))
    else:
        shutil.copy(first, second)
    ((check, finding),) = audit(data)["findings"].items()
    assert check == ("near_duplicate" if change else "exact_duplicate")
    assert [set(pair) for pair in finding["pairs"]] == [{str(first), str(second)}]
    assert f"{first.relative_to(data)} ({groups[0]})" in fastk("audit", data, *DETECTOR).out


def test_shared_background_and_blank_frames_are_not_duplicates(audit):
    data = write_data()
    background = draw_scene(np.random.default_rng(1), size=(256, 256))
    for group, shade in (("train", 60), ("test", 140)):
        background[112:144, 112:144] = shade
        write_image(data / group / "live" / f"{group}0" / "0.png", background)
        write_image(
            data / group / "live" / f"{group}1" / "1.png", np.full_like(background, 100 + shade)
        )
    assert "near_duplicate" not in audit(data)["findings"]


def test_black_bars_do_not_cause_duplicates(audit):
    data = write_data()
    rng = np.random.default_rng(1)
    face = draw_scene(rng, face=0, light=100)
    for group, patch in (("train", 0), ("test", 16)):
        face[24:28, 24:32] += patch
        padded = np.pad(face, ((0, 0), (32, 32), (0, 0)))
        write_image(data / group / "live" / f"{group}0" / "0.png", padded)
    assert "near_duplicate" not in audit(data)["findings"]


@pytest.mark.parametrize(
    ("copy", "check"),
    [
        ("train/spoof/train0/0.png", "conflicting_label"),
        ("train/spoof/train0/0.bmp", "conflicting_label"),
        ("train/live/train1/0.bmp", "repeat"),
        ("train/live/train0/copy.png", "repeat"),
        ("train/live/train0/next_frame.bmp", None),
    ],
)
def test_duplicate_within_split_is_conflict_or_repeat(audit, copy, check):
    data = write_data()
    cv2.imwrite(data / copy, cv2.imread(data / "train/live/train0/0.png"))
    assert [*audit(data)["findings"]] == ([check] if check else [])


def test_reencoded_video_and_clip_length_are_reported(audit):
    rng = np.random.default_rng(0)
    for group, label, i in product(("train", "test"), ("live", "spoof"), range(4)):
        frame_count = i + (13 if label == "spoof" else 3)
        frames = [draw_scene(rng)] * frame_count
        write_video(Path("data", group, label, f"{i}.avi"), frames)
    write_video(Path("data/train/spoof/again.mp4"), frames, "libx264")
    findings = audit("data")["findings"]
    assert [*findings] == ["near_duplicate", "clip_length"]
    assert findings["near_duplicate"]["cases"] == [
        "train/spoof/again.mp4 (train) and test/spoof/3.avi (test)"
    ]
    assert findings["clip_length"]["cases"] == ["all the data: live 4 frames, spoof 15 frames"]


def test_shared_identifiers_and_single_class_groups_are_reported(audit):
    rows = ["live,ann,a,train", "spoof,ann,b,train", "live,Ann,a,test", "live,bob,b,test"]
    rng = np.random.default_rng(0)
    lines = ["path,label,subject,video,split"]
    lines += [
        f"{write_image(Path(f'{i}.png'), draw_scene(rng))},{row}" for i, row in enumerate(rows)
    ]
    Path("m.csv").write_text("\n".join([*lines, "absent.png,spoof,ann,c,train"]))
    assert {check: finding["cases"] for check, finding in audit("m.csv")["findings"].items()} == {
        "unreadable": [f"{Path('absent.png').absolute()}: No such file or directory"],
        "shared_subject": ["ann (train, test)"],
        "shared_clip": ["a (train, test)"],
        "mixed_clip": ["b in the data"],
        "one_class": ["test (only live)"],
        "one_class_subject": ["bob (only live)"],
    }


@pytest.mark.parametrize(
    ("defect", "feature"),
    [
        (dict(spoof=dict(size=(64, 80))), "image_size"),
        (dict(spoof=dict(size=(128, 32), face=12)), "image_size"),  # the same area
        (dict(spoof=dict(face=20)), "face_size"),
        (dict(suffix=".bmp"), "file_type"),
    ],
)
def test_shortcut_is_flagged_only_in_its_domain(audit, defect, feature):
    shortcuts = audit(write_data(("door", "kiosk"), **defect))["shortcuts"]
    assert [
        (shortcut["domain"], shortcut["feature"]) for shortcut in shortcuts if shortcut["flagged"]
    ] == [("door", feature)]


@pytest.mark.parametrize(("file_count", "flagged"), [(3, False), (30, True)])
def test_brightness_auc_matches_sklearn(audit, file_count, flagged):
    rng = np.random.default_rng(0)
    labels, means = [], []
    for live, i in product((True, False), range(file_count)):
        image = draw_scene(rng, face=0, light=0 if live else 6)
        write_image(Path("data", "live" if live else "spoof", f"{i}.png"), image)
        labels.append(not live)
        means.append(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).mean())
    (shortcut,) = (item for item in audit("data")["shortcuts"] if item["feature"] == "brightness")
    assert shortcut["auc"] == pytest.approx(roc_auc_score(labels, means))
    assert (shortcut["auc"] > 0.8, shortcut["flagged"]) == (True, flagged)


def test_no_face_rate_is_reported_per_class(audit):
    data = write_data()
    for i in (0, 3, 6):
        write_image(
            data / f"test/spoof/test0/{i}.png", draw_scene(np.random.default_rng(i), face=0)
        )
    report = audit(data)
    assert [count["no_face"] for count in report["counts"]] == [
        dict(live=0, spoof=0),
        dict(live=0, spoof=0.25),
    ]
    assert report["findings"]["no_face"]["cases"] == ["test: 25.0% of spoof"]


def test_config_audit_uses_protocol_splits(audit):
    data = write_data(("door", "kiosk"))
    for person in range(3):
        shutil.copy(data / "kiosk/live/kiosk0/0.png", data / f"door/live/door{person}/copy.png")
    report = audit("ccpe/demo", "--data", data, "--cfg-options", "protocol.target=kiosk")
    assert [(count["side"], count["domain"], count["spoof"]) for count in report["counts"]] == [
        ("train", "door", 8),
        ("validation", "door", 4),
        ("target", "kiosk", 12),
    ]
    assert "(target)" in "".join(report["findings"]["exact_duplicate"]["cases"])


def test_fully_unreadable_data_is_reported(fastk):
    Path("m.csv").write_text("path,label\nabsent.png,live\n")
    assert "absent.png: No such file" in fastk("audit", "m.csv", *DETECTOR).out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "no folder or manifest"),
        (["ccpe/dem"], "Did you mean 'ccpe/demo'"),
        ([".", "--protocol", "own_data"], "need a config"),
    ],
)
def test_invalid_arguments_are_rejected(fastk, arguments, cause):
    result = fastk("audit", *arguments)
    assert (result.code, cause in result.err) == (2, True)


def test_audit_needs_neither_torch_nor_detector(monkeypatch):
    monkeypatch.setenv("FASTK_YUNET", "absent.onnx")
    script = "import sys, fastk.cli; fastk.cli.main(); sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", script, "audit", write_data(suffix=".bmp")]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Faces were not checked" in out
    assert "No face" not in out
    assert "File type" in out


def write_depth_manifest(spoof_offset=0, spoof_wall=3000, missing_spoof_count=0):
    """Writes 24 files per class. A face is about 600 mm away, and its wall 3,000 mm."""
    rng = np.random.default_rng(0)
    lines = ["path,label,depth"]
    distances = []
    for label, i in product(("live", "spoof"), range(24)):
        image, is_spoof = draw_scene(rng), label == "spoof"
        write_image(Path(f"{label}{i}.png"), image)
        distances.append(rng.integers(500, 700) + spoof_offset * is_spoof)
        depth = np.where(image.min(axis=2) > 235, distances[-1], spoof_wall if is_spoof else 3000)
        depth[::2] = 0  # holes
        cv2.imwrite(f"{label}{i}_depth.png", depth.repeat(2, 0).repeat(2, 1).astype(np.uint16))
        is_missing = is_spoof and i < missing_spoof_count
        lines.append(f"{label}{i}.png,{label},{'' if is_missing else f'{label}{i}_depth.png'}")
    Path("depth.csv").write_text("\n".join(lines))
    return distances


def test_distance_is_measured_on_the_face_and_follows_edited_depth(audit):
    write_depth_manifest(spoof_wall=1000)
    assert audit("depth.csv")["findings"] == {}
    distances = write_depth_manifest(spoof_offset=150)
    report = audit("depth.csv")
    assert list(report["findings"]) == ["distance"]
    (shortcut,) = (item for item in report["shortcuts"] if item["feature"] == "distance")
    assert shortcut["auc"] == pytest.approx(roc_auc_score([0] * 24 + [1] * 24, distances))
    assert float(shortcut["live"]) == np.median(distances[:24])


def test_modality_that_one_class_often_lacks_is_a_shortcut(audit, fastk):
    write_depth_manifest(missing_spoof_count=12)
    findings = audit("depth.csv")["findings"]
    assert list(findings) == ["has_depth"]
    assert "live 100% of files, spoof 50% of files" in findings["has_depth"]["cases"][0]
    text = fastk("audit", "depth.csv", *DETECTOR).out
    assert "* 75.0" in text
    assert "Has ir" not in text


def test_absent_and_misshapen_depth_files_are_reported(audit):
    write_depth_manifest()
    Path("live0_depth.png").unlink()
    cv2.imwrite("live1_depth.png", np.full((20, 64), 600, np.uint16))
    absent, misshapen = audit("depth.csv")["findings"]["unreadable"]["cases"]
    assert "live0_depth.png" in absent
    assert "live1_depth.png: it is 64 x 20" in misshapen

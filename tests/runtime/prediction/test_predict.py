import json
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastk import Predictor
from fastk.cache.storage import get_cache_root
from fastk.errors import UserError
from fastk.runtime.prediction.drawing import LABEL_COLORS
from fastk.runtime.thresholds import select_apcer_threshold, select_bpcer_threshold
from fastk.structures import Sample
from support.scenes import draw_scene, parse_predictions, train_for_scenes, train_run
from support.training import write_image, write_video

LIVE, SPOOF = (True, 10, 20, 60), (False, 100, 30, 40)


@pytest.fixture(scope="module")
def run(captures, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTK_CACHE", str(tmp_path_factory.mktemp("cache")))
        return train_for_scenes(captures, tmp_path_factory.mktemp("run"))


@pytest.fixture
def predictor(run):
    return Predictor(run)


def test_all_faces_are_scored_and_the_largest_decides(predictor):
    both = predictor(draw_scene(LIVE, SPOOF), channels="rgb")
    assert [(face.box, face.label) for face in both.faces] == [
        ((10, 20, 60, 60), "live"),
        ((100, 30, 40, 40), "spoof"),
    ]
    assert (both.label, both.score) == ("retry", pytest.approx(both.faces[0].score))
    attacked = predictor(draw_scene((True, 10, 20, 20), SPOOF), channels="rgb")
    assert attacked.label == "spoof"
    assert not attacked


def test_files_arrays_and_pil_images_agree_and_nothing_is_cached(predictor):
    image = draw_scene(LIVE)
    tag = Image.Exif()
    tag[0x0112] = 6  # shown turned clockwise
    Image.fromarray(np.rot90(image)).save("turned.png", exif=tag)
    expected = predictor(write_image(Path("a.png"), image))
    others = [
        predictor(image, channels="rgb"),
        predictor(image[..., ::-1], channels="bgr"),
        predictor(Image.fromarray(image).convert("RGBA")),
        predictor("turned.png"),
        predictor(Image.open("turned.png")),
    ]
    assert [prediction.faces for prediction in others] == [expected.faces] * 5
    assert not get_cache_root().exists()


def test_stream_keeps_its_order_though_the_caller_reuses_one_array(predictor):
    def generate_frames():
        frame = draw_scene()
        for i in range(70):
            frame[:] = draw_scene((i % 3 == 0, 10, 10, 50), seed=i)
            yield frame

    labels = [
        prediction.label for prediction in predictor.stream(generate_frames(), channels="rgb")
    ]
    assert labels == ["spoof" if i % 3 else "live" for i in range(70)]


@pytest.mark.parametrize(
    ("source", "channels", "cause"),
    [
        (draw_scene(LIVE), None, "channels="),
        (draw_scene(LIVE) / 255, "rgb", "uint8"),
        (draw_scene(LIVE)[..., 0], "rgb", "height, width, 3"),
        (None, "bgr", "not NoneType"),  # what OpenCV gives for a file that it cannot read
        (b"", None, "is empty"),
        (StringIO("text"), None, 'mode "rb"'),
    ],
)
def test_ambiguous_input_is_refused(predictor, source, channels, cause):
    with pytest.raises(UserError, match=cause):
        predictor(source, channels)


def test_video_is_drawn_as_a_sheet_of_nine_frames(predictor):
    video = write_video(Path("clip.avi"), [draw_scene(LIVE, seed=i) for i in range(40)])
    assert predictor.draw(video, predictor(video)).shape == (3 * 96, 3 * 160, 3)


def test_no_face_and_broken_files_are_never_live_and_stop_nothing(fastk, run):
    write_image(Path("in/dark.png"), draw_scene())
    write_video(Path("in/dark.mp4"), [draw_scene()] * 5, "libx264")
    write_image(Path("in/more/ok.png"), draw_scene(LIVE))
    for name in ("a.jpg", "b.mp4", "c.png", "d.mov", "notes.txt"):
        Path("in", name).write_text("not a picture")
    result = fastk("predict", run, "in", "gone.jpg", "--json", "--threshold=-1e9")
    rows = parse_predictions(result, code=1)
    assert [row["label"] for row in rows] == [*["error"] * 4, "no_face", "no_face", "live", "error"]
    assert [row["score"] is None for row in rows] == [row["label"] != "live" for row in rows]
    assert rows[-2].keys() == {"path", "label", "score", "faces", "threshold", "model", "model_id"}
    assert "No such file" in rows[-1]["error"]
    assert "5 error, 1 live, 2 no_face" in fastk("predict", run, "in", "gone.jpg").out


def test_score_that_is_not_a_number_is_an_error(predictor):
    predictor.model.model.head.requires_grad_(False).classifier.bias[1] = np.inf
    assert predictor(draw_scene(LIVE), "rgb").label == "error"


def test_drawing_marks_copies_and_overwrites_nothing(fastk, run, predictor):
    image = draw_scene(LIVE, SPOOF)
    drawn = predictor.draw(image, predictor(image, "rgb"), "rgb")
    assert (image == draw_scene(LIVE, SPOOF)).all()
    assert (tuple(drawn[60, 10]), tuple(drawn[60, 100])) == (
        LABEL_COLORS["live"],
        LABEL_COLORS["spoof"],
    )

    files = [write_image(Path(directory, "a.jpg"), image) for directory in ("x", "y")]
    before = files[0].read_bytes()
    assert fastk("predict", run, *files, "--draw", "x").code == 0
    assert sorted(file.name for file in Path("x").iterdir()) == ["a-2.jpg", "a-3.jpg", "a.jpg"]
    assert files[0].read_bytes() == before


def test_target_rate_holds_in_expectation():
    random, apcers, bpcers = np.random.default_rng(0), [], []
    for _ in range(2000):
        values = np.float32(np.r_[random.uniform(0, 1, 79), random.uniform(-9, 0, 40)])
        kinds = np.repeat(["", "replay", "print"], [40, 39, 40])
        samples = [Sample(Path(str(i)), not kind, str(kind)) for i, kind in enumerate(kinds)]
        scored = [*zip(samples, values.tolist(), strict=True)]
        apcers.append(1 - select_apcer_threshold(scored, 0.05))  # of replay, the harder species
        bpcers.append(select_bpcer_threshold(scored, 0.05))
    assert (np.mean(apcers), np.mean(bpcers)) == pytest.approx((0.05, 0.05), abs=0.003)


def test_target_rate_counts_each_clip_once():
    samples = [Sample(Path(str(i)), i < 200, video=str(i // 50)) for i in range(400)]
    with pytest.raises(UserError, match=r"at least 20 attacks .* there are 4"):
        select_apcer_threshold([*zip(samples, range(400), strict=True)], 0.05)


def test_target_rate_sets_the_threshold(fastk, run):
    results = json.loads((run / "results.json").read_text())

    strict = json.loads(fastk("test", run, "--bpcer", 0.5, "--json").out)
    assert strict["threshold"] == Predictor(run, bpcer=0.5).threshold > results["threshold"]
    assert strict["bpcer"] > 0
    count = results["validation"]["samples"]["spoof"] // 2  # a person's images are one clip
    with pytest.raises(UserError, match=f"at least 1000 attacks .* there are {count}"):
        Predictor(run, apcer=0.001)


def test_run_that_trained_on_all_its_data_is_not_tested_on_that(fastk, captures):
    train_run(captures, "run", {"protocol.target": None}, "recommended/default")
    tested = json.loads(fastk("test", "run", "--json").out)
    recorded = json.loads(Path("run/results.json").read_text())["validation"]
    assert all(tested[key] == recorded[key] for key in recorded.keys() - {"step", "caveats"})
    assert "scores that the run recorded" in tested["notes"][0]


def test_user_error_exits_2(fastk, run):
    photo = write_image(Path("a.png"), draw_scene(LIVE))
    Path("empty").mkdir()
    Path("folds").mkdir()
    Path("folds/results.json").write_text('{"format": 1, "folds": {"target_a": {}}}')
    for arguments, cause in [
        (["predict", run, "empty", "gone.jpg"], "no image or video"),
        (["predict", "empty", photo], "not a run folder"),
        (["predict", run, photo, "--apcer", 5], "0.01 for 1%"),
        (["predict", run, photo, "--threshold", "nan"], "finite"),
        (["predict", run, photo, "--draw", photo], "a.png"),
        (["predict", "folds", photo], str(Path("folds/target_a"))),
        (["test", "folds"], str(Path("folds/target_a"))),
    ]:
        result = fastk(*arguments)
        assert (result.code, result.out) == (2, ""), arguments
        assert cause in result.err

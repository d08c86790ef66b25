"""The decision fails closed: several faces, videos, and what a viewer would see."""

import io
import json
import os
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from fastk import Predictor
from fastk.errors import UserError
from fastk.registry import FACE_DETECTORS
from fastk.runtime.faces.detectors import Face
from fastk.runtime.prediction.captures import Capture, Detection
from fastk.runtime.prediction.decision import CaptureScores
from support.scenes import (
    LONGER_TRAINING,
    draw_scene,
    parse_predictions,
    train_for_scenes,
    train_run,
)
from support.training import draw_image, write_image, write_video

LIVE, SPOOF = (True, 10, 20, 60), (False, 10, 20, 60)
BESIDE = (False, 100, 30, 50)


@pytest.fixture(scope="module")
def runs(captures, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTK_CACHE", str(tmp_path_factory.mktemp("cache")))
        directory = tmp_path_factory.mktemp("runs")
        return train_for_scenes(captures, directory / "a"), train_run(
            captures, directory / "b", LONGER_TRAINING
        )


@pytest.fixture
def run(runs):
    return runs[0]


@pytest.fixture
def predictor(run):
    return Predictor(run)


def clip(faces_in, length=96, name="clip.avi", codec="mjpeg"):
    return write_video(Path(name), [draw_scene(*faces_in(i)) for i in range(length)], codec)


def test_prediction_collections_refuse_bool(predictor):
    photo = write_image(Path("in/a.png"), draw_scene(SPOOF))
    for several in (predictor([photo]), predictor("in"), predictor.stream(photo)):
        with pytest.raises(TypeError, match=r"all\(predictions\)"):
            bool(several)
    assert not predictor(photo).faces[0]
    with pytest.raises(UserError, match="empty"):
        predictor("")
    Path("empty").mkdir()
    assert not all(predictor("empty"))
    assert all(predictor([write_image(Path("b.png"), draw_scene(LIVE))]))


@pytest.mark.parametrize(
    "create_source",
    [list, tuple, dict, io.BytesIO, io.StringIO, bytearray, lambda: iter([]), lambda: [[]]],
)
def test_empty_input_is_an_error(predictor, create_source):
    with pytest.raises(UserError):
        all(predictor(create_source()))
    with pytest.raises(UserError):
        all(predictor.stream(create_source()))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("upload.mp4", "ffconcat version 1.0\nfile alice.ts\n"),
        ("upload.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nalice.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlist_cannot_open_other_files(predictor, name, text):
    assert predictor(clip(lambda _: [LIVE], 9, "alice.ts", "libx264")).live
    Path(name).write_text(text)
    assert predictor(name).label == "error"


def test_recognisable_spoof_beside_a_larger_live_face_is_not_live(predictor):
    for capture in (draw_scene(LIVE, BESIDE), clip(lambda _: [LIVE, BESIDE], 30)):
        prediction = predictor(capture, "rgb")
        assert (prediction.label, prediction.reason) == ("retry", "several_faces")
    assert not predictor(clip(lambda i: [LIVE, BESIDE][: 1 + (i > 70)]))
    assert predictor(draw_scene(LIVE, (True, *BESIDE[1:])), "rgb")
    assert predictor(draw_scene(LIVE, (False, 100, 30, 20)), "rgb")  # as a poster far behind


PARTLY_SPOOF = {
    "second half": lambda i: i >= 48,
    "first half": lambda i: i < 48,
    "last eighth": lambda i: i >= 84,
    "last frame": lambda i: i == 95,
    "a moment": lambda i: 40 <= i < 43,
    "all but eight frames": lambda i: i % 12,
    "every other frame": lambda i: i % 2,
}


@pytest.mark.parametrize("is_spoof", PARTLY_SPOOF.values(), ids=PARTLY_SPOOF)
def test_clip_that_is_partly_spoof_is_spoof(predictor, is_spoof):
    assert predictor(clip(lambda i: [SPOOF if is_spoof(i) else LIVE])).label == "spoof"


def test_slow_fade_to_an_attack_is_spoof(predictor):
    shares = np.interp(np.arange(200), [0, 130, 170], [0, 0, 1])
    frames = [
        np.uint8((1 - share) * draw_scene(LIVE) + share * draw_scene(SPOOF)) for share in shares
    ]
    assert predictor(write_video(Path("clip.avi"), frames)).label == "spoof"


def test_moving_live_face_that_is_sometimes_missed_stays_live(predictor):
    prediction = predictor(clip(lambda i: [(True, 5 + i, 20, 50)] if i % 10 else [], 90))
    assert prediction.live
    assert prediction.faces[-1].frame == 89
    assert len({face.frame for face in prediction.faces}) >= 16


def test_face_in_one_frame_is_too_short(predictor):
    for frame in (0, 50):
        prediction = predictor(clip(lambda i, frame=frame: [LIVE] * (i == frame), 100))
        assert (prediction.label, prediction.reason) == ("retry", "too_short")


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mjpeg"), ("a.mkv", "libx264")])
def test_truncated_video_is_too_short(predictor, name, codec):
    file = write_video(Path(name), [draw_scene(LIVE, seed=i) for i in range(120)], codec)
    assert predictor(file).live
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 6])
    assert predictor(file).reason == "too_short"


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp", "a.tif"])
def test_every_frame_of_an_animation_counts(predictor, name):
    first, *rest = (Image.fromarray(draw_scene((i == 0, 10, 20, 60), seed=i)) for i in range(21))
    first.save(name, save_all=True, append_images=rest, lossless=True)
    assert predictor(name).label == predictor(Image.open(name)).label == "spoof"


def write_variable_rate_clip(name, frames, milliseconds):
    if not name.endswith((".mp4", ".mkv")):
        first, *others = map(Image.fromarray, frames)
        first.save(name, save_all=True, append_images=others, duration=milliseconds, lossless=True)
        return name
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", rate=25, width=160, height=96, options={"bf": "0"})
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        packets = []
        for image, start in zip(frames, np.cumsum([0, *milliseconds]).tolist(), strict=False):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = start, Fraction(1, 1000)
            packets += stream.encode(frame)
        for packet, duration in zip(packets + stream.encode(), milliseconds, strict=True):
            packet.duration = duration
            container.mux(packet)
    return name


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.gif", "a.mp4", "a.mkv"])
def test_frames_are_weighted_by_duration(predictor, name):
    live_frames = [draw_scene(LIVE, seed=i) for i in range(30)]
    for frames, milliseconds, expected in [
        ([live_frames[0], draw_scene()], [40, 3960], ("retry", "too_short")),
        ([draw_scene(), *live_frames], [8000] + [40] * 30, ("retry", "too_short")),
        ([*live_frames, draw_scene()], [40] * 29 + [8000, 40], ("live", None)),
    ]:
        prediction = predictor(write_variable_rate_clip(name, frames, milliseconds))
        assert (prediction.label, prediction.reason) == expected


def blend_scenes(spoof_fractions):
    live, spoof = draw_scene(LIVE), draw_scene(SPOOF)
    return [np.uint8((1 - fraction) * live + fraction * spoof) for fraction in spoof_fractions]


@pytest.mark.parametrize("name", ["a.png", "a.mp4"])
def test_spoof_frames_count_by_duration_and_by_number(predictor, name):
    one_spoof_frame = blend_scenes(np.interp(np.arange(120), [0, 1, 20], [1, 0.45, 0]))
    clip = write_variable_rate_clip(name, one_spoof_frame, [9000] + [40] * 119)
    assert predictor(clip).label == "spoof"
    one_live_frame = [draw_scene(SPOOF, seed=i) for i in range(40)] + [draw_scene(LIVE)]
    clip = write_variable_rate_clip(name, one_live_frame, [20] * 40 + [9000])
    assert predictor(clip).label == "spoof"


@pytest.mark.parametrize("start_frame", [0, 125, 300, 480])
def test_brief_attack_without_a_cut_is_spoof(predictor, start_frame):
    """The attack lasts 0.8 s of 20 s, so it is in at most two of the sampled frames."""
    keyframes = start_frame + np.array([-3, 3, 17, 23])
    frames = blend_scenes(np.interp(np.arange(500), keyframes, [0, 1, 1, 0]))
    assert predictor(write_video(Path("a.avi"), frames)).label == "spoof"


def test_transparent_or_blank_image_is_not_live(runs):
    predictor, random = Predictor(runs[1], threshold=-1e9), np.random.default_rng(0)
    Image.fromarray(np.dstack([draw_image(True, random), np.zeros((32, 32), np.uint8)])).save(
        "a.png"
    )
    assert not predictor("a.png")
    ramp = np.broadcast_to(np.arange(80, 180, dtype=np.uint8)[:, None, None], (100, 100, 3))
    covered = random.integers(0, 12, (200, 200, 3), np.uint8)
    flat = [np.full((64, 64, 3), level, np.uint8) for level in (0, 128, 255)]
    reasons = [prediction.reason for prediction in predictor([*flat, ramp, covered], "rgb")]
    assert reasons == ["too_dark", "blurred", "too_bright", "blurred", "too_dark"]


@FACE_DETECTORS.register_module()
class Overreaching:
    def detect(self, image):
        return [Face(np.array([-7.0, 15, 80, 120]))]


def test_boxes_lie_inside_the_frame(run):
    predictor = Predictor(run, overrides={"protocol.crop.detector.type": "Overreaching"})
    assert predictor(draw_scene(LIVE), "rgb").faces[0].box == (0, 15, 73, 96 - 15)


def test_test_measures_the_decisions_that_predict_makes(fastk, run):
    write_image(Path("d/live/plain.png"), draw_scene(LIVE))
    write_image(Path("d/live/company.png"), draw_scene(LIVE, BESIDE))
    write_image(Path("d/live/dark.png"), draw_scene())
    clip(lambda _: [LIVE], name="d/live/plain.avi")
    write_image(Path("d/spoof/held.png"), draw_scene(LIVE, BESIDE, seed=1))
    clip(lambda i: [SPOOF if i > 80 else LIVE], name="d/spoof/late.avi")
    labels = [row["label"] for row in parse_predictions(fastk("predict", run, "d", "--json"))]
    assert labels == ["retry", "no_face", "live", "live", "retry", "spoof"]
    metrics = json.loads(fastk("test", run, "--data", "d", "--json").out)
    assert (metrics["apcer"], metrics["bpcer"]) == (0, 0.5)
    assert metrics["retry"] == dict(live=0.25, spoof=0.5)
    assert metrics["no_face"] == dict(live=0.25, spoof=0)


def test_files_that_were_trained_on_are_left_out_of_a_test(fastk, run, captures):
    metrics = json.loads(fastk("test", run, "--data", captures, "--json").out)
    assert metrics["samples"] == dict(live=8, spoof=8)
    assert "32 test files" in metrics["notes"][0]


def test_exit_status_reports_errors_and_rejections(fastk, run):
    live, spoof = (write_image(Path(f"{f[0]}.png"), draw_scene(f)) for f in (LIVE, SPOOF))
    for arguments, code in [
        ([live, spoof], 0),
        ([live, "gone.png"], 1),
        ([live, "--require-live"], 0),
        ([live, spoof, "--require-live"], 1),
        ([live, "", "--require-live"], 2),
    ]:
        assert fastk("predict", run, *arguments).code == code


def test_directory_entries_are_predicted_or_counted(fastk, run):
    photo = write_image(Path("in/a.jpg"), draw_scene(LIVE)).rename("in/a.jpe")
    clip(lambda _: [LIVE], 9, "in/b.ts", "libx264")
    Path("in/bare").write_bytes(photo.read_bytes())
    os.mkfifo("in/c.jpg")
    for name in ("loop", "loop.jpg"):
        Path("in", name).symlink_to(name)
    Path("in/.hidden.jpg").write_bytes(photo.read_bytes())
    Path("in/notes.txt").write_text("no image")
    result = fastk("predict", run, "in", "--json")
    labels = {Path(row["path"]).name: row["label"] for row in parse_predictions(result, code=1)}
    assert labels == {
        **dict.fromkeys(("a.jpe", "b.ts", "bare"), "live"),
        **dict.fromkeys(("c.jpg", "loop.jpg"), "error"),
    }
    assert "Skipped 3 files" in result.err


def test_file_name_cannot_forge_a_line(fastk, run):
    write_image(Path("in/a\nlive  9.0  b.png"), draw_scene(SPOOF))
    assert "\nlive" not in fastk("predict", run, "in").out


def test_full_disk_for_drawings_loses_no_line(fastk, run, monkeypatch):
    files = [write_image(Path(f"{i}.png"), draw_scene(LIVE)) for i in range(3)]

    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Image.Image, "save", raise_disk_full)
    result = fastk("predict", run, *files, "--json", "--draw", "out")
    assert len(parse_predictions(result, code=2)) == 3
    assert "No space left" in result.err
    assert not [*Path("out").iterdir()]


def test_sigterm_keeps_every_finished_line(runs):
    photo = write_image(Path("a.png"), draw_image(True, np.random.default_rng(0)))
    command = [sys.executable, "-m", "fastk", "predict", runs[1], *[photo] * 20_000, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline()]
        process.terminate()
        lines += process.stdout.readlines()
    assert process.returncode == 128 + signal.SIGTERM
    assert len(lines) < 20_000
    assert {json.loads(line)["label"] for line in lines} == {"live"}


@pytest.mark.parametrize(
    ("dip", "frames", "label"),
    [(-0.5, 3, "live"), (-1.5, 3, "spoof"), (-0.5, 4, "spoof"), (-9, 2, "live")],
)
def test_short_run_of_low_scores_needs_a_margin(dip, frames, label):
    detections = [Detection(frame, (0, 0, 99, 99)) for frame in range(26)]
    scores = np.r_[[2.0] * 10, [dip] * frames, [2.0] * (16 - frames)]
    capture = Capture(None, detections, timelines=[[*range(26)]])
    assert CaptureScores(capture, scores).decide(0).label == label

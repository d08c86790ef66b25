"""Running decisions: on frames with given times, on a video, and on a stream on loopback."""

import json
import signal
import socket
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path
from threading import Event, Thread, current_thread, main_thread
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

import fastk as package
from fastk.errors import UserError
from fastk.runtime.live.monitor import Monitor
from fastk.runtime.prediction.captures import Capture, Detection
from fastk.runtime.prediction.decision import CaptureScores
from support.cameras import serve_camera
from support.paths import TESTS_DIRECTORY
from support.scenes import draw_scene
from support.training import write_image, write_video

LIVE, SPOOF = (True, 10, 20, 60), (False, 10, 20, 60)


def run_monitor(get_faces, duration, rate=30):
    """Each frame's time and states. A face is (left, score, reason), or without the reason."""
    monitor, random = Monitor(0, max_age_seconds=1), np.random.default_rng(0)
    for seconds in np.arange(0, duration, 1 / rate).tolist():
        faces = get_faces(seconds)
        detections = [Detection(0, (round(x), 0, 100, 100), *reason) for x, _, *reason in faces]
        capture = Capture(None, detections, image=random.integers(0, 256, (100, 720, 3), np.uint8))
        monitor.add_frame(
            CaptureScores(capture, np.array([face[1] for face in faces])), seconds, seconds
        )
        yield seconds, monitor.get_faces(seconds)


@pytest.mark.parametrize("rate", [2, 5, 12, 30, 60])
@pytest.mark.parametrize(
    ("later", "label", "reason"),
    [
        ([(0, -0.01)], "spoof", None),
        ([(0, -9)], "spoof", None),
        ([], "no_face", None),
        ([(0, 9, "too_dark")], "retry", "too_dark"),
        ([(0, 9), (300, -9)], "retry", "several_faces"),
    ],
)
def test_live_needs_evidence_and_is_withdrawn_within_a_second(rate, later, label, reason):
    frames = [*run_monitor(lambda seconds: [(0, 9)] if seconds < 5 else later, 6.5, rate)]
    assert [faces[0].label for _, faces in frames[:2]] == [None, None]
    assert all(faces[0] for seconds, faces in frames if 1 <= seconds < 5)
    assert {(f[0].label, f[0].reason) for seconds, f in frames if seconds >= 5.51} == {
        (label, reason)
    }


def test_isolated_outlier_frames_are_ignored():
    odd = {40: [(0, -5)], 41: [(0, -5)], 60: [], 80: [(0, 3), (300, -9)]}
    assert all(
        f[0]
        for seconds, f in run_monitor(lambda seconds: odd.get(round(30 * seconds), [(0, 3)]), 4)
        if seconds > 1
    )


def test_intermittently_detected_spoof_blocks_a_live_face():
    def get_faces(seconds):
        is_detected = round(seconds / 0.6) % 2
        return [(0, 9), (300, -9)] if is_detected else [(0, 9)]

    *_, (_, faces) = run_monitor(get_faces, 4.5, rate=1 / 0.6)
    assert (faces[0].label, faces[0].reason) == ("retry", "several_faces")


def test_unscored_crowd_withdraws_live():
    monitor = Monitor(0, max_age_seconds=1)
    for index in range(4):
        image = draw_scene(LIVE, seed=index)
        capture = Capture(None, [Detection(0, (10, 20, 60, 60))], image=image)
        monitor.add_frame(CaptureScores(capture, np.ones(1)), index / 10, index / 10)
    assert monitor.get_faces(0.3)[0].label == "live"
    crowd = Capture(None, reason="several_faces", image=image)
    monitor.add_frame(CaptureScores(crowd, np.empty(0)), 0.4, 0.4)
    assert monitor.get_faces(0.4)[0].label == "no_face"


def test_two_frames_alternating_slowly_are_never_live():
    monitor = Monitor(0, max_age_seconds=2)
    for index in range(8):
        image = draw_scene(LIVE, seed=index % 2)
        capture = Capture(None, [Detection(0, (10, 20, 60, 60))], image=image)
        monitor.add_frame(CaptureScores(capture, np.ones(1)), 1.6 * index, 1.6 * index)
        assert monitor.get_faces(1.6 * index)[0].label != "live"


def test_face_that_is_spoof_in_every_other_frame_is_never_live():
    frames = run_monitor(lambda seconds: [(0, 9 if round(30 * seconds) % 2 else -1)], 4)
    assert not any(faces[0] for _, faces in frames)


def test_face_that_comes_back_needs_new_evidence():
    frames = run_monitor(lambda seconds: [] if 2 <= seconds < 3 else [(0, 9)], 4)
    labels = [label for label, _ in groupby(faces[0].label for _, faces in frames)]
    assert labels == [None, "live", "no_face", None, "live"]


@pytest.mark.parametrize("second", [True, False])
def test_two_people_who_cross_keep_their_numbers_and_decisions(scene_export, second):
    predictor = package.Predictor(scene_export)
    batch_scorer, monitor, seen = predictor.batch_scorer, Monitor(predictor.threshold, 1), []
    frames = [
        draw_scene((True, 2 + i, 8, 36), (second, 122 - i, 50, 36), seed=i) for i in range(120)
    ]
    for frame in frames[50:71]:  # one passes behind the other
        frame[8:44] = 0
    clip = cv2.VideoCapture(str(write_video(Path("cross.avi"), frames, "ffv1")))
    for i in range(120):
        image = cv2.cvtColor(clip.read()[1], cv2.COLOR_BGR2RGB)
        monitor.add_frame(batch_scorer.score_source(image, keep_image=True), i / 25, i / 25)
        seen += monitor.get_faces(i / 25)
    by_row = {top: [item for item in seen if (item.box[1] < 30) == top] for top in (True, False)}
    assert sorted({item.face for item in states} for states in by_row.values()) in (
        [{1}, {2}],
        [{2}, {1}],
    )
    assert by_row[True][-1].box[0] > 100 > 20 > by_row[False][-1].box[0]
    assert [states[-1].label for states in by_row.values()] == (
        ["live"] * 2 if second else ["retry", "spoof"]
    )
    assert second or not any(seen)


def test_crossing_faces_are_tracked_by_velocity():
    def get_faces(seconds):
        first, second = (150 * seconds, 9), (600 - 150 * seconds, 8)
        return [first] if abs(first[0] - second[0]) < 70 else [first, second]

    *_, (_, faces) = run_monitor(get_faces, 4, rate=12)
    assert [(item.face, item.score, item.box[0] > 300) for item in faces] == [
        (1, 9, True),
        (2, 8, False),
    ]


def test_video_plays_at_its_own_speed_and_prints_each_change(fastk, scene_export):
    parts = [[LIVE], [SPOOF], [], [LIVE]]
    clip = write_video(
        Path("a.mp4"), [draw_scene(*parts[i // 50], seed=i) for i in range(200)], "libx264"
    )
    result = fastk("watch", scene_export, clip, "--json")
    events = [json.loads(line) for line in result.out.splitlines()]
    labels = ["live", "spoof", "no_face", "live", "no_face", "ended"]
    assert (result.code, [item.get("label", item["event"]) for item in events]) == (0, labels)
    for item, begins in zip(events, [0, 2, 4, 6, 7.9], strict=False):
        assert item["time"] >= begins


def test_slow_model_drops_frames_and_does_not_lag(scene_export):
    frames = [draw_scene(LIVE, seed=i) for i in range(75)]
    for i, frame in enumerate(frames):
        frame[-4:, : 2 * i] = 20
    shown = []

    def record_frame(image, faces):
        shown.append(np.count_nonzero(image[-2, :, 1] > 10) // 2)
        time.sleep(0.4)

    events = [
        *package.watch(
            scene_export, write_video(Path("a.avi"), frames, "ffv1"), on_frame=record_frame
        )
    ]
    assert events[0].label == "live"
    assert np.diff(shown[:-1]).min() >= 8
    assert shown[-1] == 74


def test_stream_that_stalls_is_not_live_and_is_opened_again(scene_export):
    end = time.monotonic() + 60

    def check_deadline(*_):
        assert time.monotonic() < end

    with serve_camera(is_sending := Event()) as (address, connections):
        events = package.watch(scene_export, address, on_frame=check_deadline)
        assert next(events).label == "live"
        is_sending.clear()
        withdrawn, stalled = next(events), next(events)
        assert (withdrawn.label, stalled.event) == ("no_face", "stalled")
        is_sending.set()
        assert [next(events).event, next(events).label] == ["resumed", "live"]
        assert len(connections) > 1
        assert "secret" not in stalled.message
        events.close()


def test_sigterm_ends_a_watch_with_status_0(scene_export):
    with serve_camera(Event()) as (address, _):
        command = [sys.executable, "-m", "fastk", "watch", scene_export, address]
        options = dict(stdout=subprocess.PIPE, cwd=TESTS_DIRECTORY)
        with subprocess.Popen(
            [*command, "--import", "support.patch_detector"], **options
        ) as process:
            assert b"face 1: live" in process.stdout.readline()
            process.send_signal(signal.SIGTERM)
            assert b"face 1: no_face" in process.stdout.read()
            assert process.wait(30) == 0


def test_only_watch_opens_an_address(fastk, scene_export):
    with serve_camera(Event()) as (address, connections):
        assert fastk("predict", scene_export, address).code == 2
        assert package.Predictor(scene_export)(address).label == "error"
        assert connections == []


def test_camera_gives_rgb_and_is_released(scene_export, monkeypatch):
    released = []

    class Camera:
        def __init__(self, index):
            self.isOpened, self.release = lambda: index == 2, lambda: released.append(index)

        def read(self):
            time.sleep(1 / 30)
            return True, draw_scene(LIVE, seed=time.monotonic_ns())[..., ::-1].copy()

    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    assert next(package.watch(scene_export, 2)).label == "live"
    assert released == [2]
    with pytest.raises(UserError, match="camera 0 cannot be read: it is not conn"):
        next(package.watch(scene_export, "0"))


def test_wrong_source_exits_2_with_its_cause(fastk, scene_export, monkeypatch):
    write_image(Path("a.png"), draw_scene(LIVE))
    Path("a.mp4").write_text("not a video")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"rtsp://ann:secret@127.0.0.1:{unused.getsockname()[1]}/a"
        for source, cause in [
            ("a.png", "Use predict"),
            ("a.mp4", "a.mp4 cannot be read"),
            ("b.mp4", "No such file"),
            ("file:///a.mp4", "An address starts with"),
            (closed, "Connection refused"),
        ]:
            result = fastk("watch", scene_export, source)
            assert (result.code, cause in result.err, "secret" in result.err) == (2, True, False)
    if sys.platform == "linux":
        monkeypatch.delenv("DISPLAY", raising=False)
        assert "needs a desktop" in fastk("watch", scene_export, "a.mp4", "--show").err


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_transport_stream_joined_between_keyframes_opens(scene_export, codec):
    with av.open("whole.ts", "w") as container:
        stream = container.add_stream(codec, rate=25, width=160, height=96, gop_size=50)
        stream.options = {"sc_threshold": "0" if codec == "libx264" else "1000000000"}
        for index in range(100):
            frame = av.VideoFrame.from_ndarray(draw_scene(LIVE, seed=index), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    content = Path("whole.ts").read_bytes()

    def send_content():
        with listener.accept()[0] as connection:
            for offset in range(len(content) // 1880 * 188, len(content), 1880):
                connection.sendall(content[offset : offset + 1880])
                time.sleep(4 * 1880 / len(content))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (sender := Thread(target=send_content)).start()
        events = package.watch(scene_export, f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        assert next(events).label == "live"
        sender.join()
        events.close()


@pytest.mark.skipif(sys.platform != "linux", reason="Video4Linux")
def test_camera_device_file_is_opened_on_the_calling_thread(scene_export, monkeypatch):
    calls = []

    def open_camera(device, *_):
        calls.append((device, current_thread()))
        return SimpleNamespace(isOpened=lambda: False, release=lambda: None)

    monkeypatch.setattr(cv2, "VideoCapture", open_camera)
    Path("usb-camera").symlink_to("/dev/null")  # a character device, as in /dev/v4l/by-id
    for source in (0, "usb-camera"):
        with pytest.raises(UserError, match="not connected"):
            next(package.watch(scene_export, source))
    assert calls == [(0, main_thread()), ("usb-camera", main_thread())]


def test_unsupported_scheme_is_not_offered(fastk, scene_export):
    message = fastk("watch", scene_export, "srt://127.0.0.1:1").err
    offered, _, refused = message.partition("; not ")
    assert ("rtsp" in offered, "srt" in offered, refused) == (True, False, "srt.\n")

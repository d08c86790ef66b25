"""`fastk.LivenessChallenge`, on a rendered head."""

from collections import Counter
from functools import partial
from itertools import groupby, product
from random import Random
from statistics import median
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastk import LivenessChallenge, Predictor
from fastk.errors import UserError
from fastk.runtime.challenge.continuity import HeadObservation
from fastk.runtime.challenge.pose import Pose
from fastk.runtime.challenge.session import MAX_FRAME_COUNT
from fastk.runtime.challenge.turns import draw_directions
from fastk.runtime.faces.detectors import Face
from support.heads import (
    LANDMARKS,
    MARKER_OVERRIDES,
    SteeredCamera,
    render_head,
    render_tilted_photo,
    run_challenge,
)
from support.marker_detector import Markers
from support.paths import REPOSITORY

# Recordings, as (seconds, degrees) between which the head moves linearly.
SWEEP = [(0, 0), (1, 0), (1.6, 42), (2.4, 42), (3.6, -42), (4.4, -42), (5, 0), (6, 0)]
ONE_TURN = [(0, 0), (1.5, 0), (2, 42), (2.3, 42), (2.8, 0)]
PAUSED_SWEEP = [*ONE_TURN, (4.3, 0), (4.8, -42), (5.1, -42), (5.6, 0)]


def memoize_by_pixels(function):
    results = {}

    def get_result(image, *arguments, **options):
        if (key := image.tobytes()) not in results:
            results[key] = function(image, *arguments, **options)
        return results[key]

    return get_result


@pytest.fixture(scope="module")
def predictor(scene_export):
    return Predictor(scene_export, overrides=MARKER_OVERRIDES)


@pytest.fixture(scope="module")
def permissive_predictor(scene_export):
    """Calls every face live, so that the challenge stands alone. It scores each image once."""
    predictor = Predictor(scene_export, threshold=-1e6, overrides=MARKER_OVERRIDES)
    scorer, detector = predictor.batch_scorer, predictor.batch_scorer.cropper.finder.detector
    scorer.score_source = memoize_by_pixels(scorer.score_source)
    detector.detect = memoize_by_pixels(detector.detect)
    return predictor


def get_final_state(predictor, camera, seed=0, frame_rate=10):
    return run_challenge(LivenessChallenge(predictor, seed), camera, frame_rate)[-1][1]


def list_instructions(history):
    return [name for name, _ in groupby(state.instruction for _, state in history)]


def play_recording(keyframes, offset_seconds=0):
    times, angles = np.transpose(keyframes)

    def get_frame(timestamp, _):
        degrees = np.interp((timestamp + offset_seconds) % times[-1], times, angles)
        return render_head(round(degrees))

    return get_frame


def switch_rendering(render, start_seconds, end_seconds=np.inf):
    """Returns a steered camera that uses `render` between the two times."""
    camera = SteeredCamera()

    def get_frame(timestamp, instruction):
        camera.render = render if start_seconds <= timestamp < end_seconds else render_head
        return camera(timestamp, instruction)

    return get_frame


@pytest.mark.parametrize(("frame_rate", "max_seconds"), [(5, 13), (10, 12), (30, 12)])
def test_steered_head_passes(permissive_predictor, frame_rate, max_seconds):
    histories = [
        run_challenge(
            LivenessChallenge(permissive_predictor, seed), SteeredCamera(seed=seed), frame_rate
        )
        for seed in range(10)
    ]
    assert [history[-1][1].label for history in histories] == ["live"] * 10
    assert median(history[-1][0] for history in histories) <= max_seconds
    for history in histories:
        instructions = list_instructions(history)
        assert instructions[::2] == ["face_camera"] * 5
        assert set(instructions[1::2]) == {"turn_left", "turn_right"}
        assert not any(state or state.reference_image is not None for _, state in history[:-1])


@pytest.mark.parametrize(("head_degrees", "max_tilt"), [*product((0, 12, -12), (30, 50, -50))])
def test_tilted_photo_completes_no_turn(permissive_predictor, head_degrees, max_tilt):
    render = partial(render_tilted_photo, head_degrees=head_degrees)
    for seed in range(4):
        camera = SteeredCamera(render, {"turn_left": max_tilt, "turn_right": -max_tilt})
        state = get_final_state(permissive_predictor, camera, seed)
        assert (state.label, state.reason, state.completed_turn_count) == ("retry", "no_turn", 0)


def test_face_too_narrow_for_its_yaw_is_not_a_turn(permissive_predictor, monkeypatch):
    """YuNet moves the nose of a steeply tilted picture sideways, as this detector does."""
    detector = permissive_predictor.batch_scorer.cropper.finder.detector
    (face,) = detector.detect(render_head())
    steering = SteeredCamera(lambda degrees: degrees)

    def get_frame(timestamp, instruction):
        fraction = steering(timestamp, instruction) / 42
        offsets = (face.landmarks - (80, 60)) * (1 - 0.6 * abs(fraction), 1)
        offsets[2, 0] += 0.38 * fraction * (offsets[1, 0] - offsets[0, 0])
        monkeypatch.setattr(
            detector, "detect", lambda _: [type(face)(face.box, np.add(offsets, (80, 60)))]
        )
        return render_head()

    state = get_final_state(permissive_predictor, get_frame)
    assert (state.label, state.reason, state.completed_turn_count) == ("retry", "flat_face", 0)


def test_looped_recordings_never_pass(permissive_predictor, monkeypatch):
    monkeypatch.setattr(HeadObservation, "from_face", memoize_by_pixels(HeadObservation.from_face))
    recordings, turn_counts = (SWEEP, PAUSED_SWEEP, ONE_TURN), Counter()
    for seed in range(1000):
        camera = play_recording(recordings[seed % 3], seed % 2 * Random(-seed).uniform(0, 6))
        state = get_final_state(permissive_predictor, camera, seed, frame_rate=5)
        assert state.label == "retry"
        turn_counts[state.completed_turn_count] += 1
    assert turn_counts[3] > 0  # so the recordings' timing is good enough to count


def test_recording_with_perfect_timing_passes_only_its_own_sequence(permissive_predictor):
    """Its turns are left, left, right, left; and each comes after the longest delay."""
    keyframes = [(0, 0)]
    for index, degrees in enumerate((42, 42, -42, 42)):
        keyframes += [(2.6 * index + 1.6, 0), (2.6 * index + 2.1, degrees), (2.6 * index + 2.6, 0)]
    expected = ["turn_left", "turn_left", "turn_right", "turn_left"]
    passed_seeds, expected_seeds = [], []
    for seed in range(48):
        if get_final_state(permissive_predictor, play_recording(keyframes), seed):
            passed_seeds.append(seed)
        if draw_directions(Random(seed), 4) == expected:
            expected_seeds.append(seed)
    assert passed_seeds == expected_seeds != []


@pytest.mark.parametrize(("turn_count", "sequence_count"), [(4, 12), (6, 60)])
def test_sequences_are_equally_likely(turn_count, sequence_count):
    random = Random(0)
    counts = Counter(
        tuple(draw_directions(random, turn_count)) for _ in range(400 * sequence_count)
    )
    assert len(counts) == sequence_count
    assert 320 < min(counts.values()) <= max(counts.values()) < 480


def test_unseeded_challenges_differ_and_seeded_ones_repeat(permissive_predictor):
    def list_turns(seed):
        challenge = LivenessChallenge(permissive_predictor, seed, turn_count=8)
        return tuple(list_instructions(run_challenge(challenge, SteeredCamera(), 5))[1::2])

    assert list_turns(3) == list_turns(3)
    assert len(list_turns(3)) == 8
    assert len({list_turns(None) for _ in range(4)}) > 1


@pytest.mark.parametrize("start_seconds", [0.2, 1.3, 2.0, 4.5, 7.0])
@pytest.mark.parametrize("change", [dict(person="second"), dict(center=(120, 60), scale=0.8)])
def test_cut_to_another_person_fails(permissive_predictor, start_seconds, change):
    render = partial(render_head, **change)
    assert get_final_state(permissive_predictor, SteeredCamera(render)).label == "live"
    history = run_challenge(
        LivenessChallenge(permissive_predictor, 0), switch_rendering(render, start_seconds)
    )
    end_seconds, state = history[-1]
    assert (state.label, state.reason, end_seconds) == ("retry", "face_changed", start_seconds)


def test_slow_dissolve_to_another_person_fails(permissive_predictor):
    steering = SteeredCamera(lambda degrees: degrees)

    def get_frame(timestamp, instruction):
        degrees, weight = steering(timestamp, instruction), min(1, timestamp / 4)
        second = render_head(degrees, person="second")
        second = np.where((second > 200).any(axis=2, keepdims=True), second, second // 3)
        return ((1 - weight) * render_head(degrees) + weight * second).astype(np.uint8)

    state = get_final_state(permissive_predictor, get_frame)
    assert (state.label, state.reason) == ("retry", "face_changed")


@pytest.mark.parametrize(
    ("create_camera", "reason"),
    [
        (lambda: SteeredCamera(targets={"turn_left": -42, "turn_right": 42}), "wrong_turn"),
        (lambda: SteeredCamera(targets={"turn_left": 20, "turn_right": -20}), "no_turn"),
        (lambda: SteeredCamera(speed=1000), "pose_jump"),
        (lambda: play_recording([(0, 0), (0.6, 0), (1.1, 42), (99, 42)]), "early_turn"),
        (lambda: lambda *_: render_head(30), "timeout"),
        (lambda: switch_rendering(lambda _: 0 * render_head(), 2, 3.2), "face_lost"),
    ],
)
def test_failure_has_its_reason(permissive_predictor, create_camera, reason):
    state = get_final_state(permissive_predictor, create_camera())
    assert (state.label, state.reason, state.reference_image) == ("retry", reason, None)


def test_brief_loss_of_the_face_and_a_bystander_are_tolerated(predictor, permissive_predictor):
    bystander = render_head(person="second", center=(140, 30), scale=0.45)
    assert len(predictor(bystander, "rgb").faces) == 1
    assert get_final_state(permissive_predictor, switch_rendering(lambda _: bystander, 0.7, 1))


def test_gap_between_frames_fails(permissive_predictor):
    state = get_final_state(permissive_predictor, SteeredCamera(), frame_rate=0.9)
    assert (state.label, state.reason) == ("retry", "low_frame_rate")


def test_frame_count_is_bounded(permissive_predictor):
    challenge, frame = LivenessChallenge(permissive_predictor), np.zeros((8, 8, 3), np.uint8)
    labels = [challenge.update(frame, 0, "rgb").label for _ in range(MAX_FRAME_COUNT + 1)]
    assert labels == [None] * MAX_FRAME_COUNT + ["retry"]


@pytest.mark.parametrize("spoof_seconds", [(0, np.inf), (5, np.inf), (2, 5)])
def test_passive_model_rejects_a_head_that_follows_every_instruction(
    predictor, spoof_seconds, monkeypatch
):
    score_crops, camera, timestamps = predictor.batch_scorer.score_crops, SteeredCamera(), []

    def get_frame(timestamp, instruction):
        timestamps.append(timestamp)
        return camera(timestamp, instruction)

    def lower_scores(crops):
        return score_crops(crops) - 100 * (spoof_seconds[0] <= timestamps[-1] < spoof_seconds[1])

    monkeypatch.setattr(predictor.batch_scorer, "score_crops", lower_scores)
    state = get_final_state(predictor, get_frame)
    assert (state.label, state.reason, state.completed_turn_count) == ("spoof", "low_score", 4)
    assert (bool(state), state.reference_image) == (False, None)


def test_attack_is_spoof_whether_or_not_it_turns(predictor):
    render = partial(render_head, live=False)
    for camera in (SteeredCamera(render), SteeredCamera(render, targets={})):
        assert get_final_state(predictor, camera).label == "spoof"


@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_reference_image_is_a_copy_of_a_live_frontal_frame(predictor, channels):
    challenge, camera = LivenessChallenge(predictor, seed=1), SteeredCamera()
    order, buffer = slice(None, None, 1 if channels == "rgb" else -1), render_head().copy()
    for timestamp in np.arange(0, 20, 0.1):
        buffer[:] = camera(timestamp, challenge.state.instruction)[..., order]
        state = challenge.update(buffer, timestamp, channels)
    assert (state.label, state.reason, bool(state)) == ("live", None, True)
    frontal_frames = [render_head(degrees)[..., order] for degrees in range(-10, 11)]
    assert any(np.array_equal(state.reference_image, frame) for frame in frontal_frames)
    assert state.reference_face == predictor(state.reference_image, channels).faces[0]


def test_retry_reason_is_the_instruction_until_it_is_corrected(scene_export):
    overrides = MARKER_OVERRIDES | {"limits": {"too_dark": 100}}
    predictor = Predictor(scene_export, overrides=overrides)

    def render_dark_head(degrees):
        return render_head(degrees) // 2

    history = run_challenge(
        LivenessChallenge(predictor, 0), switch_rendering(render_dark_head, 0, 4)
    )
    assert list_instructions(history)[:2] == ["too_dark", "face_camera"]
    assert history[-1][1].label == "live"
    state = get_final_state(predictor, switch_rendering(render_dark_head, 3), frame_rate=5)
    assert (state.label, state.reason) == ("retry", "too_dark")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("retry", "several_faces")),
        (dict(face_policy="largest"), ("live", None)),
        (dict(roi=(0, 0, 0.6, 1)), ("live", None)),
    ],
)
def test_predictor_options_apply_to_a_second_face(scene_export, options, expected):
    portrait = render_head(live=False, center=(125, 60), scale=0.8)
    camera = SteeredCamera(lambda degrees: render_head(degrees, center=(45, 60)) + portrait)
    predictor = Predictor(scene_export, overrides=MARKER_OVERRIDES, **options)
    state = get_final_state(predictor, camera, frame_rate=5)
    assert (state.label, state.reason) == expected


def test_face_beside_the_tracked_head_is_never_the_reference(scene_export, monkeypatch):
    larger_face = Face(np.array([80.0, 10, 80, 100]))
    monkeypatch.setattr(Markers, "detect_small", lambda *_: [larger_face], raising=False)
    predictor = Predictor(scene_export, -1e6, overrides=MARKER_OVERRIDES, face_policy="largest")
    state = get_final_state(predictor, SteeredCamera(), frame_rate=5)
    assert (state.label, state.reason) == ("retry", "several_faces")


def test_documented_example_saves_the_reference_image(predictor, monkeypatch):
    page = (REPOSITORY / "docs/reference/challenge.md").read_text("utf-8")
    camera, timestamps, namespace = SteeredCamera(), [0.0], {}

    def read_frame():
        timestamps.append(timestamps[-1] + 0.2)
        return True, camera(timestamps[-1], namespace["state"].instruction)[..., ::-1]

    monkeypatch.setattr(cv2, "VideoCapture", lambda _: SimpleNamespace(read=read_frame))
    monkeypatch.setattr("time.monotonic", lambda: timestamps[-1])
    monkeypatch.setattr("fastk.Predictor", lambda _: predictor)
    exec(page.split("```python")[1].split("```")[0], namespace)
    assert abs(cv2.imread("reference.jpg")[..., ::-1] - render_head().astype(float)).mean() < 10


@given(st.lists(st.floats(-0.4, 0.4), min_size=4, max_size=4), st.integers(-35, 35))
def test_yaw_is_invariant_to_affine_transforms(changes, degrees):
    x, y, z = LANDMARKS.T
    angle = np.radians(degrees)
    points = np.column_stack([x * np.cos(angle) + z * np.sin(angle), y])
    transformed = points @ (np.eye(2) + np.reshape(changes, (2, 2))) + 50
    nose_depth, eye_distance = z[2] - z[0], x[1] - x[0]
    expected = nose_depth * np.tan(angle) / eye_distance
    assert Pose.from_landmarks(transformed).yaw == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((render_head(), 2), 'needs channels="rgb"'),
        ((None, 2, "bgr"), "frame is a NoneType"),
        ((render_head()[..., 0], 2, "rgb"), "uint8 array"),
        ((render_head(), float("nan"), "rgb"), "timestamp is nan"),
        ((render_head(), "2", "rgb"), "expected a number of seconds"),
        ((render_head(), 0.5, "rgb"), "before the previous frame's"),
    ],
)
def test_invalid_update_is_refused_and_changes_nothing(predictor, arguments, cause):
    challenge = LivenessChallenge(predictor)
    challenge.update(render_head(), 1, "rgb")
    with pytest.raises(UserError, match=cause):
        challenge.update(*arguments)
    assert challenge.update(render_head(), 1.1, "rgb").label is None


def test_invalid_construction_is_refused(predictor, scene_export):
    for turn_count in (3, 9, 4.5, "4"):
        with pytest.raises(UserError, match="turn_count is"):
            LivenessChallenge(predictor, turn_count=turn_count)
    with pytest.raises(UserError, match=r"expected fastk\.Predictor"):
        LivenessChallenge(scene_export)
    whole_image = {"protocol.crop.detector.type": "WholeImage"}
    with pytest.raises(UserError, match="WholeImage, gives none"):
        LivenessChallenge(Predictor(scene_export, overrides=whole_image))
    with pytest.raises(UserError, match="Patches, gives none"):
        LivenessChallenge(Predictor(scene_export)).update(render_head(), 0, "rgb")

"""Frames picked out of a video, against a plain decode from the start."""

from contextlib import suppress
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from fastk.data.media_files import open_media
from fastk.runtime.media.images import MediaLimits, UnreadableError
from fastk.runtime.media.video import VideoReader
from support.training import write_video

LENGTH = 48
X264 = "keyint=12:min-keyint=12:scenecut=0:b-adapt=0:"
X265 = "log-level=none:pools=none:keyint=12:min-keyint=12:bframes=3:b-adapt=0:"
ENCODINGS = {
    "baseline.mp4": ("libx264", {"x264-params": X264 + "bframes=0"}),
    "b_frames.mp4": ("libx264", {"x264-params": X264 + "bframes=3:b-pyramid=normal"}),
    "b_frames.mkv": ("libx264", {"x264-params": X264 + "bframes=3"}),
    "open_gop.mov": ("libx264", {"x264-params": X264 + "bframes=4:open-gop=1"}),
    "hevc.mp4": ("libx265", {"x265-params": X265 + "temporal-layers=3"}),
    "open_hevc.mov": ("libx265", {"x265-params": X265 + "open-gop=1"}),
    "vp8.webm": ("libvpx", {"g": "12"}),
    "vp9.webm": ("libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    "mpeg4.avi": ("mpeg4", {"g": "12"}),
    "mpeg4.mp4": ("mpeg4", {"g": "12", "bf": "2"}),
    "mjpeg.avi": ("mjpeg", {}),
}
AWKWARD = {
    "b_frames.avi": ENCODINGS["b_frames.mp4"],
    "b_frames.mts": ENCODINGS["b_frames.mp4"],
    "mpeg4_b_frames.avi": ENCODINGS["mpeg4.mp4"],
    "refresh.mp4": ("libx264", {"x264-params": X264 + "bframes=0:intra-refresh=1"}),
    "interlaced.mts": ("libx264", {"x264-params": X264 + "interlaced=1"}),
    "mpeg2.mpg": ("mpeg2video", {"g": "12", "bf": "2"}),
}


@cache
def draw_moving_scene():
    wall = cv2.resize(np.random.default_rng(0).integers(0, 256, (8, 24, 3), np.uint8), (192, 64))
    return [np.ascontiguousarray(wall[:, 2 * i : 2 * i + 96]) for i in range(LENGTH)]


def encode(name, edit=lambda packets: packets, frames=None, turn=None):
    """`edit` changes the packets before they are written."""
    codec, options = (ENCODINGS | AWKWARD)[name]
    layout = {"movflags": "faststart"} if name.endswith((".mp4", ".mov")) else {}
    with av.open(str(Path(name).absolute()), "w", options=layout) as container:
        stream = container.add_stream(codec, rate=25, options=options)
        stream.height, stream.width = 64, 96
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if turn:
            stream.set_display_rotation(*turn)
        pictures = [
            av.VideoFrame.from_ndarray(f, format="rgb24") for f in frames or draw_moving_scene()
        ]
        container.mux(edit([p for picture in (*pictures, None) for p in stream.encode(picture)]))
    return Path(name)


def decode_all_frames(path):
    frames = []
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for packet in container.demux(video=0):
            with suppress(av.InvalidDataError):
                frames += [] if packet.is_corrupt else packet.decode()
    return [frame.to_ndarray(format="rgb24") for frame in frames]


def assert_same_frames(path):
    expected, video, random = decode_all_frames(path), VideoReader(path), np.random.default_rng(0)
    assert len(video) == len(expected)
    alone = [{i} for i in range(len(expected) + 1)]
    for frame_indices in alone + [
        set(random.integers(LENGTH, size=n).tolist()) for n in (2, 4, 8, 99)
    ]:
        found = list(video.read_frames(frame_indices))
        assert [i for i, _ in found] == sorted(i for i in frame_indices if i < len(expected))
        assert all(np.array_equal(image, expected[i]) for i, image in found)
    return len(expected)


@pytest.mark.parametrize("name", ENCODINGS)
def test_common_videos_give_exact_frames_with_no_decode_from_the_start(name, monkeypatch):
    monkeypatch.setattr(
        VideoReader, "_decode_all_frames", lambda self: (pytest.fail("slow") for _ in "1")
    )
    assert assert_same_frames(encode(name)) == LENGTH


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_videos_give_exact_frames(name):
    assert assert_same_frames(encode(name)) == LENGTH


@pytest.mark.parametrize("name", ["baseline.mp4", "b_frames.mp4", "open_gop.mov", "hevc.mp4"])
@pytest.mark.parametrize("trimmed", [5, 17])
def test_frames_that_an_edit_list_trims_are_not_counted(name, trimmed):
    def trim(packets):
        for packet in packets:
            packet.pts, packet.dts = packet.pts - trimmed, packet.dts - trimmed
        return packets

    assert assert_same_frames(encode(name, trim)) == LENGTH - trimmed


@pytest.mark.parametrize("name", ["b_frames.mp4", "b_frames.mkv", "vp8.webm", "mpeg4.avi"])
def test_truncated_file_keeps_its_earlier_frames(name):
    path = encode(name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert 0 < assert_same_frames(path) < LENGTH


@pytest.mark.parametrize("name", ["b_frames.mkv", "open_gop.mov", "open_hevc.mov"])
def test_file_that_starts_late_lacks_the_frames_that_cannot_be_decoded(name):
    def from_second_keyframe(packets):
        return packets[[i for i, packet in enumerate(packets) if packet.is_keyframe][1] :]

    assert assert_same_frames(encode(name, from_second_keyframe)) <= LENGTH - 12
    assert assert_same_frames(encode(name, lambda packets: packets[3:])) <= LENGTH - 3


@pytest.mark.parametrize("name", ["mpeg4.mp4", "hevc.mp4", "baseline.mp4"])
def test_false_keyframe_flags_are_not_trusted(name):
    def mark_extra_keyframes(packets):
        for packet in packets[::5]:
            packet.is_keyframe = True
        return packets

    assert assert_same_frames(encode(name, mark_extra_keyframes)) == LENGTH


def test_vp8_frames_that_are_never_shown_are_not_counted():
    def hide_frame(packets):
        packets[7].update(bytes([bytes(packets[7])[0] & ~0x10]) + bytes(packets[7])[1:])
        return packets

    assert assert_same_frames(encode("vp8.webm", hide_frame)) == LENGTH - 1


def test_mpeg4_placeholders_for_dropped_frames_are_not_counted():
    def drop_one(packets):
        # A start code; then P-frame, same second, marker, time 7 of 25, marker, not coded, padding.
        placeholder = av.Packet(b"\0\0\1\xb6" + int("0101001111001111", 2).to_bytes(2))
        for field in ("stream", "time_base", "pts", "dts"):
            setattr(placeholder, field, getattr(packets[7], field))
        return [*packets[:7], placeholder, *packets[8:]]

    assert assert_same_frames(encode("mpeg4.avi", drop_one)) == LENGTH - 1


@pytest.mark.parametrize("name", ["b_frames.mp4", "vp8.webm", "mjpeg.avi"])
def test_single_frame_is_a_video(name):
    assert assert_same_frames(encode(name, frames=draw_moving_scene()[:1])) == 1


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_rotates_and_mirrors_frames(degrees, mirrored):
    path = encode("baseline.mp4", frames=draw_moving_scene()[:2], turn=(degrees, mirrored))
    turned = np.rot90(decode_all_frames(path)[1], degrees // 90)
    assert np.array_equal(
        dict(VideoReader(path).read_frames({1}))[1], turned[:, ::-1] if mirrored else turned
    )


@pytest.mark.parametrize("name", ["baseline.mp4", "mpeg2.mpg"])
@pytest.mark.parametrize(("limit", "cause"), [("frames", "frames"), ("video_pixels", "pixels")])
def test_video_past_a_limit_is_refused_undecoded(name, limit, cause, monkeypatch):
    monkeypatch.delattr(VideoReader, "_decode_all_frames")
    with pytest.raises(UnreadableError, match=f"over 20 {cause}"):
        len(VideoReader(encode(name), MediaLimits(**{limit: 20})))


@pytest.mark.parametrize("name", ["b_frames.mp4", "vp8.webm", "mpeg4.avi"])
def test_damaged_video_gives_every_frame_that_it_counts_or_is_refused(name):
    path, random = encode(name), np.random.default_rng(0)
    intact, outcomes = np.fromfile(path, np.uint8), set()
    for damage in np.geomspace(1, 3000, 30).astype(int):
        data = intact.copy()
        data[random.integers(len(data), size=damage)] = random.integers(256, size=damage)
        data.tofile(path)
        try:
            frame_indices = range(0, len(video := VideoReader(path)), 7)
            outcomes.add([i for i, _ in video.read_frames(frame_indices)] == [*frame_indices])
        except UnreadableError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_tag_that_is_not_utf8_does_not_matter():
    path = write_video(Path("a.avi"), [np.zeros((16, 16, 3), np.uint8)] * 3)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe9\xff\xfe"))
    assert len(VideoReader(path)) == 3


def test_pixels_that_are_not_square_are_stretched():
    with av.open("a.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=25, width=72, height=54)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        narrow = cv2.resize(
            cv2.circle(np.zeros((54, 96, 3), np.uint8), (48, 27), 20, [255] * 3, -1), (72, 54)
        )
        container.mux(stream.encode(av.VideoFrame.from_ndarray(narrow, format="rgb24")))
        container.mux(stream.encode())
    ((_, image),) = open_media(Path("a.mp4")).read_frames({0})
    _, _, width, height = cv2.boundingRect(np.uint8(image[..., 0] > 128))
    assert width == pytest.approx(height, abs=1)


@pytest.mark.parametrize(("transfer", "white"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdr_reference_white_is_shown_as_white(transfer, white):
    """ITU-R BT.2408 gives its signal level. Without tone mapping it would be grey."""
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=25, width=32, height=32, pix_fmt="yuv420p10le")
        frame = av.VideoFrame.from_ndarray(
            np.full((32, 32, 3), round(255 * white), np.uint8), "rgb24"
        )
        frame = frame.reformat(format="yuv420p10le")
        for tagged in (stream.codec_context, frame):
            tagged.color_trc, tagged.color_primaries, tagged.colorspace = transfer, 9, 9
        container.mux([*stream.encode(frame), *stream.encode()])
    ((_, image),) = open_media(Path("a.mkv")).read_frames({0})
    assert image.mean() > 255 * white + 20

"""Video files as sequences of upright RGB frames."""

import math
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Set
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, cast

import av
import av.filter
import cv2
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType
from PIL import Image

from fastk.runtime.media.images import (
    THUMBNAIL_SIZE,
    Frame,
    MediaLimits,
    TooLargeError,
    UnreadableError,
    to_rgb,
)
from fastk.runtime.media.packets import PacketIndex, index_packets

CONTAINER_FORMATS = "asf,avi,flv,matroska,mov,mpeg,mpegts,mxf,ogg,h264,hevc,mpegvideo"
HDR_TRANSFERS = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers them
MIN_DURATION_FRACTION = 0.95  # the fraction of its declared time that a complete file holds
LAST_FRAME_SECONDS = 0.25  # seconds, for a last packet that states no duration
MAX_REORDER_DEPTH = 4  # the last packet's frame is among this many last frames
MIN_FRAME_SECONDS = 1e-6  # a shorter duration is a repeated or missing timestamp
DEFAULT_FRAME_RATE = 25  # frames a second, for a file that states none
TimedFrames = Generator[tuple[float | None, Callable[[], np.ndarray]]]


def _apply_display_matrix(image: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """PyAV reports the tag that rotates or mirrors a frame, but does not apply it."""
    if (tag := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # The stored pixel (x, y) is shown at (ax + cy, bx + dy).
        (a, b, _), (c, d, _), _ = np.frombuffer(bytes(tag), np.int32).reshape(3, 3).tolist()
        if abs(b) > abs(a):
            image, a, d = image.transpose(1, 0, 2), c, b
        image = image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(image)


def _build_tone_mapper(frame: av.VideoFrame) -> av.filter.Graph:
    """Returns a filter from HDR, which phones record by default, to BT.709."""
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(None, frame.width, frame.height, frame.format, None, frame.time_base),
        graph.add("scale", "out_transfer=bt709:out_primaries=bt709"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    return graph


class VideoReader:
    """A video file. Its declared frame count is ignored, since real files get it wrong.

    The frames are those of a plain decode from the start, but most are never decoded.
    """

    is_recording = True  # so it ends, unlike a camera's stream

    def __init__(self, source: Path | IO[bytes], limits: MediaLimits | None = None) -> None:
        self.source, self.limits = source, limits or MediaLimits()
        self._pixel_aspect, self._has_corrupt_end = 1.0, False
        self._tone_mappers: dict[tuple[int, int, str], av.filter.Graph] = {}

    def _open_container(self) -> InputContainer:
        # A playlist or a script would have FFmpeg open the other files that it names.
        options = {"format_whitelist": CONTAINER_FORMATS, "protocol_whitelist": "file"}
        if isinstance(source := self.source, Path):
            return av.open(f"file:{source.absolute()}", container_options=options)
        source.seek(0)
        return av.open(source, "r", container_options=options)

    def _check_pixels(self, width: int, height: int) -> None:
        aspect_factor = max(self._pixel_aspect, 1 / self._pixel_aspect)
        if width * height * aspect_factor > (max_pixels := self.limits.video_pixels):
            raise TooLargeError(f"a frame has over {max_pixels:,} pixels. Scale it down")

    def _iterate_intact_packets(self, stream: av.VideoStream) -> Iterator[av.Packet]:
        """Yields the packets, except for the broken last one of a truncated file."""
        for count, packet in enumerate(cast(InputContainer, stream.container).demux(stream)):
            self.limits.check_cancelled()
            if count > self.limits.frames:
                raise TooLargeError(f"it has over {self.limits.frames:,} frames. Cut it into clips")
            if packet.size and not packet.is_corrupt:
                yield packet

    @contextmanager
    def _open_source(self) -> Iterator[av.VideoStream]:
        container = None
        try:
            with self._open_container() as container:
                stream = cast(av.VideoStream | None, container.streams.best("video"))
                if not stream or not stream.codec_context:
                    raise UnreadableError("it holds no video stream in a known format")
                self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
                self._check_pixels(stream.codec_context.width, stream.codec_context.height)
                stream.codec_context.thread_count = 1  # files are decoded in parallel instead
                yield stream
        except av.ArgumentError, av.InvalidDataError, av.EOFError:
            if container is None:
                raise UnreadableError("it is not an image or video in a supported format") from None
            raise UnreadableError("the video is damaged") from None
        except av.FFmpegError as error:
            raise UnreadableError(error.strerror) from error

    def has_valid_header(self) -> bool:
        """Whether its header is a video's."""
        with suppress(UnreadableError), self._open_source():
            return True
        return False

    def convert_frame(self, frame: av.VideoFrame) -> np.ndarray:
        """Upright RGB, with square pixels."""
        image: np.ndarray
        if frame.color_trc in HDR_TRANSFERS:
            if (
                frame_format := (frame.width, frame.height, frame.format.name)
            ) not in self._tone_mappers:
                self._tone_mappers[frame_format] = _build_tone_mapper(frame)
            self._tone_mappers[frame_format].push(frame)
            image = self._tone_mappers[frame_format].pull().to_ndarray()
        elif any(component.is_alpha for component in frame.format.components):
            image = to_rgb(Image.fromarray(frame.to_ndarray(format="rgba")))
        else:
            image = frame.to_ndarray(format="rgb24")
        return image

    def _convert_for_display(self, frame: av.VideoFrame) -> np.ndarray:
        image = self.convert_frame(frame)
        if (aspect := self._pixel_aspect) != 1:
            image = cv2.resize(image, None, fx=max(aspect, 1), fy=max(1 / aspect, 1))
        return _apply_display_matrix(image, frame)

    @cached_property
    def _duration_info(self) -> tuple[float, bool]:
        """The duration in seconds, and whether the last packet is broken or comes too early."""
        with self._open_source() as stream:
            container = cast(InputContainer, stream.container)
            start, end, is_corrupt = math.inf, -math.inf, False
            # A container's own duration is that of its longest stream.
            for packet in container.demux(stream) if stream.duration else container.demux():
                self.limits.check_cancelled()
                timestamp = packet.dts if packet.pts is None else packet.pts
                if packet.size and timestamp is not None:
                    start = min(start, float(timestamp * packet.time_base))
                    end = max(end, float((timestamp + (packet.duration or 0)) * packet.time_base))
                    is_corrupt = packet.is_corrupt
            declared_seconds = (container.duration or 0) / av.time_base - max(start, 0)
            if stream.duration and stream.time_base:
                ticks = stream.frames if container.format.name == "avi" else stream.duration
                declared_seconds = float(ticks * stream.time_base)
        if (seconds := max(end - start, 0)) > self.limits.seconds:
            raise TooLargeError(f"it is over {self.limits.seconds:g} seconds long. Cut it")
        return (
            seconds,
            is_corrupt or seconds + LAST_FRAME_SECONDS < MIN_DURATION_FRACTION * declared_seconds,
        )

    @property
    def is_truncated(self) -> bool:
        """For some containers, this is known only after `iterate_frames`."""
        return self._duration_info[1] or self._has_corrupt_end

    def iterate_frames(self) -> Iterator[Frame]:
        """Every frame, in order."""
        reformatter = av.video.reformatter.VideoReformatter()
        corrupt_flags = deque[bool](maxlen=MAX_REORDER_DEPTH)
        for frame in self._decode_all_frames():
            corrupt_flags.append(frame.is_corrupt)
            thumbnail = reformatter.reformat(
                frame, THUMBNAIL_SIZE, THUMBNAIL_SIZE, "rgb24", None, None, "AREA"
            )
            yield Frame(thumbnail.to_ndarray(), partial(self._convert_for_display, frame))
        self._has_corrupt_end = any(corrupt_flags)

    @cached_property
    def _index(self) -> PacketIndex | None:
        with self._open_source() as stream:
            index = index_packets(stream, packets := self._iterate_intact_packets(stream))
            deque(packets, maxlen=0)  # so that too long a video is refused before any decoding
            return index

    def _decode_stream(self, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        keyframe_count, has_decoded = 0, False
        for packet in chain(self._iterate_intact_packets(stream), [None]):
            keyframe_count += packet is not None and packet.is_keyframe
            try:
                frames = stream.decode(packet)
            except av.InvalidDataError:
                # A stream joined between keyframes has no parameter sets yet. A threaded decoder
                # reports that late, even after the first keyframe.
                if has_decoded or keyframe_count > 1:
                    raise
                continue
            for frame in frames:
                has_decoded = True
                self._check_pixels(frame.width, frame.height)  # the size may change midway
                yield frame

    def _decode_all_frames(self) -> Iterator[av.VideoFrame]:
        with self._open_source() as stream:
            yield from self._decode_stream(stream)

    def _iterate_timed_frames(self, stream: av.VideoStream) -> TimedFrames:
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = 2  # each further thread delays the frames by one
        period = 1 / float(stream.guessed_rate or DEFAULT_FRAME_RATE)
        for frame_index, frame in enumerate(self._decode_stream(stream)):
            seconds = frame_index * period if frame.pts is None else frame.time
            yield seconds, partial(self._convert_for_display, frame)

    def iterate_timed_frames(self) -> TimedFrames:
        """Yields each frame's presentation time, and a function that returns its pixels."""
        with self._open_source() as stream:
            yield from self._iterate_timed_frames(stream)

    def _decode_ranges(
        self, index: PacketIndex, frame_indices: Set[int]
    ) -> Iterator[av.VideoFrame]:
        """Yields frames whose `pts` is their index. It stops at a mislabelled keyframe."""
        packet_ranges = index.find_packet_ranges(frame_indices)
        with self._open_source() as stream:
            context, packets = stream.codec_context, enumerate(self._iterate_intact_packets(stream))
            # Not HEVC, where a "non-reference" frame may still serve the temporal layers above it.
            can_skip_frames = context.name == "h264"

            def decode_range(first: int, last: int) -> Iterator[av.VideoFrame]:
                for position, packet in packets:
                    if position >= first:
                        packet.pts = frame_index = int(index.frame_by_packet[position])
                        skip = can_skip_frames and frame_index not in frame_indices
                        context.skip_frame = "NONREF" if skip else "DEFAULT"
                        yield from stream.decode(packet)
                    if position == last:
                        break
                yield from stream.decode(None)
                context.flush_buffers()

            for first, last in packet_ranges.items():
                for count, frame in enumerate(decode_range(first, last)):
                    follows_seek = first > 0 and count == 0 and not context.codec.intra_only
                    if follows_seek and frame.pict_type != PictureType.I:
                        return
                    yield frame

    @cached_property
    def _timestamps(self) -> np.ndarray:
        """Each frame's presentation time in seconds, or NaN if the frame has none."""
        if self._index:
            return self._index.timestamps
        return np.array([frame.time for frame in self._decode_all_frames()], float)

    def __len__(self) -> int:
        return len(self._timestamps)

    @cached_property
    def frame_durations(self) -> np.ndarray:
        """How long each frame is shown, in seconds. Frames without timestamps are equally long."""
        total_seconds, _ = (
            self._duration_info
        )  # first, so that a video over the limit is not decoded
        durations = np.diff(np.sort(self._timestamps))
        if not durations.size or not np.isfinite(durations).all() or not durations.any():
            return np.full(len(self), total_seconds / max(len(self), 1) or 1 / DEFAULT_FRAME_RATE)
        durations = np.append(durations, total_seconds - durations.sum())
        median_duration = np.median(durations[durations > 0])
        return np.where(durations > MIN_FRAME_SECONDS, durations, median_duration)

    def read_frames(self, frame_indices: Collection[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the index and the RGB pixels of each of those frames that exists, in order."""
        remaining_indices = {i for i in frame_indices if not self._index or i < len(self)}
        if self._index and remaining_indices:
            for frame in self._decode_ranges(self._index, frozenset(remaining_indices)):
                if remaining_indices and frame.pts == (frame_index := min(remaining_indices)):
                    remaining_indices.remove(frame_index)
                    yield frame_index, self._convert_for_display(frame)
        # Frames that seeking did not return are decoded from the start.
        for frame_index, frame in enumerate(
            islice(self._decode_all_frames(), max(remaining_indices, default=-1) + 1)
        ):
            if frame_index in remaining_indices:
                remaining_indices.remove(frame_index)
                yield frame_index, self._convert_for_display(frame)
        if self._index and remaining_indices:
            raise UnreadableError(
                f"the video is damaged: frame {min(remaining_indices)} cannot be decoded"
            )

"""Finds the packets that a frame depends on, without decoding any."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import av
import numpy as np

# Codecs in which a packet is one frame, except in the cases that `_is_one_frame` knows.
SINGLE_FRAME_PACKET_CODECS = {"av1", "h264", "hevc", "mpeg4", "vp8", "vp9"}
PROGRESSIVE_FIELD_ORDER = (
    1  # FFmpeg's field orders above this are interlaced: a packet may be half a frame
)
MAX_PLACEHOLDER_BYTES = 19  # bytes; MPEG-4 marks a dropped frame with a packet this small
HIDDEN_FRAME = -1


@dataclass(frozen=True)
class PacketIndex:
    """Packets are counted in the file's order, and frames in the order in which they are shown."""

    frame_by_packet: np.ndarray  # for each packet; HIDDEN_FRAME if it serves only to decode others
    packet_by_frame: np.ndarray  # for each frame
    keyframe_packet_by_frame: (
        np.ndarray
    )  # for each frame, the keyframe's packet that its decoding starts from
    timestamps: np.ndarray  # for each frame, in seconds

    def find_packet_ranges(self, frames: Collection[int]) -> dict[int, int]:
        """Returns the ranges of packets that `frames` need, as {first: last}."""
        ranges: dict[int, int] = {}
        start = end = -1
        for first, last in sorted(
            (int(self.keyframe_packet_by_frame[i]), int(self.packet_by_frame[i])) for i in frames
        ):
            if first > end:
                start = first
            ranges[start] = end = max(end, last)
        return ranges


def _is_one_frame(packet: av.Packet, codec: str) -> bool:
    if codec == "vp8":
        return bool(memoryview(packet)[0] & 0x10)  # the show_frame bit (RFC 6386, section 9.1)
    return codec != "mpeg4" or packet.size > MAX_PLACEHOLDER_BYTES


def index_packets(stream: av.VideoStream, packets: Iterable[av.Packet]) -> PacketIndex | None:
    """None if only decoding can tell which frames there are."""
    context = stream.codec_context
    codec, is_intra_only = context.codec.canonical_name, context.codec.intra_only
    if not is_intra_only and (
        codec not in SINGLE_FRAME_PACKET_CODECS or context.field_order > PROGRESSIVE_FIELD_ORDER
    ):
        return None
    rows = []
    for packet in packets:
        has_new_extradata = packet.has_sidedata("new_extradata")  # which seeking would skip
        if packet.pts is None or has_new_extradata or not _is_one_frame(packet, codec):
            return None
        rows.append((packet.pts, is_intra_only or packet.is_keyframe, not packet.is_discard))
    times, is_key, is_shown = np.array(rows, np.int64).reshape(-1, 3).T
    keyframe_packets, shown_packets = np.flatnonzero(is_key), np.flatnonzero(is_shown)
    # Some containers, such as AVI, give reordered frames timestamps in packet order.
    is_reordered = bool((np.diff(times[shown_packets]) < 0).any())
    if not keyframe_packets.size or is_reordered != context.has_b_frames:
        return None
    packet_by_frame = shown_packets[np.argsort(times[shown_packets], kind="stable")]
    keyframe_indices = np.searchsorted(keyframe_packets, packet_by_frame, "right") - 1
    # A frame that is shown before its keyframe depends on the previous keyframe.
    keyframe_indices -= times[packet_by_frame] < times[keyframe_packets[keyframe_indices]]
    if (
        keyframe_indices < 0
    ).any():  # the file was cut between keyframes, so decoders drop its first frames
        return None
    frame_by_packet = np.full(len(rows), HIDDEN_FRAME)
    frame_by_packet[packet_by_frame] = np.arange(len(packet_by_frame))
    timestamps = times[packet_by_frame] * float(stream.time_base or 0)
    return PacketIndex(
        frame_by_packet, packet_by_frame, keyframe_packets[keyframe_indices], timestamps
    )

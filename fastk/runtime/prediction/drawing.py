"""Predictions, drawn on copies of the images."""

from collections.abc import Iterable, Sequence
from math import ceil, sqrt
from pathlib import Path

import cv2
import numpy as np
from more_itertools import divide
from PIL import Image, ImageDraw, ImageFont

from fastk.errors import UserError
from fastk.runtime.common.files import generate_numbered_names, write_atomically
from fastk.runtime.media.images import ImageReader, UnreadableError
from fastk.runtime.media.opening import try_file
from fastk.runtime.prediction.captures import IN_MEMORY_PATH, open_media
from fastk.runtime.prediction.predictions import Box, Prediction, ScoredFace
from fastk.runtime.prediction.sources import Upload

LABEL_COLORS = {"live": (0, 114, 178), "spoof": (213, 94, 0)}  # colour-blind safe
UNDECIDED_COLOR = (90, 90, 90)
MAX_TILE_COUNT = 9
TILE_SIZE = 640  # pixels on the longer side of a video's frame


def draw_boxes(
    image: np.ndarray, faces: Iterable[tuple[Box, str | None, str]], scale: float = 1
) -> Image.Image:
    """Each face is a box, a label that sets its colour, and a text."""
    size = np.maximum(1, np.round(np.multiply(image.shape[1::-1], scale))).astype(int).tolist()
    canvas = Image.fromarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA))
    painter, line_width = ImageDraw.Draw(canvas), max(1, round(max(size) / 250))
    font = ImageFont.load_default(max(12, 8 * line_width))
    for box, label, text in faces:
        left, top, width, height = np.multiply(box, scale).tolist()
        color = LABEL_COLORS.get(label or "", UNDECIDED_COLOR)
        painter.rectangle((left, top, left + width, top + height), outline=color, width=line_width)
        corner = max(left, 0) + line_width, max(top - 11 * line_width, 0) + line_width
        x0, y0, x1, y1 = painter.textbbox(corner, text, font)
        painter.rectangle(
            (x0 - line_width, y0 - line_width, x1 + line_width, y1 + line_width), fill=color
        )
        painter.text(corner, text, "white", font)
    return canvas


def _select_frames(faces: Sequence[ScoredFace]) -> set[int]:
    """Returns the lowest-scoring frame of each of up to MAX_TILE_COUNT segments."""
    segments = filter(None, map(list, divide(MAX_TILE_COUNT, faces)))
    return {min(segment, key=lambda face: face.score or 0).frame for segment in segments} or {0}


def _format_face(face: ScoredFace) -> str:
    return face.label if face.score is None else f"{face.label} {face.score:.2f}"


def draw_prediction(
    source: Path | ImageReader | Upload | np.ndarray, prediction: Prediction
) -> np.ndarray:
    """Returns RGB. An image keeps its size; a video gives a grid of some of its scored frames."""
    frame_indices = _select_frames(prediction.faces)

    def draw_frame(frame_index: int, image: np.ndarray) -> Image.Image:
        boxes = [
            (face.box, face.label, _format_face(face))
            for face in prediction.faces
            if face.frame == frame_index
        ]
        scale = min(1, TILE_SIZE / max(image.shape)) if len(frame_indices) > 1 else 1
        return draw_boxes(image, boxes, scale)

    def draw_frames(_: Path) -> list[Image.Image]:
        if isinstance(source, np.ndarray):
            return [draw_frame(0, source)]
        media = open_media(source)
        return [draw_frame(index, image) for index, image in media.read_frames(frame_indices)]

    path = source if isinstance(source, Path) else IN_MEMORY_PATH
    tiles = try_file(draw_frames, path, on_disk=isinstance(source, Path))
    if isinstance(tiles, UnreadableError):
        raise UserError(str(tiles))
    columns = ceil(sqrt(len(tiles)))
    width, height = tiles[0].size
    sheet = Image.new("RGB", (columns * width, ceil(len(tiles) / columns) * height))
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width, index // columns * height))
    return np.array(sheet)


def save_drawing(image: np.ndarray, directory: Path, name: str) -> Path:
    """As NAME.jpg, or NAME-2.jpg and so on, so that nothing is overwritten."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = (directory / f"{stem}.jpg" for stem in generate_numbered_names(name))
    path = next(path for path in paths if not path.exists())
    with write_atomically(path) as partial:
        Image.fromarray(image).save(partial, "JPEG", quality=92)
    return path

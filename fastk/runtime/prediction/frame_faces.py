"""Detects and crops the faces of one frame. Nothing here has state, so frames can be parallel."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from fastk.runtime.faces.cropper import FaceCropper
from fastk.runtime.faces.detectors import Face
from fastk.runtime.faces.inputs import MAIN_INPUT
from fastk.runtime.faces.overlays import Picture
from fastk.runtime.faces.planes import FaceRegion
from fastk.runtime.media.images import THUMBNAIL_SIZE
from fastk.runtime.prediction.predictions import Box
from fastk.runtime.prediction.selection import FaceSelection, is_same_face, translate_face

MIN_DETAIL = 3  # grey levels; the flattest of 1,062 real face crops has 23
DARK_LEVEL, BRIGHT_LEVEL = 64, 192


class TooManyFacesError(Exception):
    pass


@dataclass(frozen=True)
class FrameFace:
    face: Face
    box: Box  # clipped to the frame
    box_index: int | None  # into the selection's `boxes`, if it has any
    inputs: dict[str, np.ndarray]
    region: FaceRegion


@dataclass
class FrameFaces:
    shape: tuple[int, ...]  # of the frame
    faces: list[FrameFace] = field(default_factory=list)
    blank_reason: str | None = None  # the retry reason of a face that was dropped as blank


def detect_blank_crop(crop: np.ndarray) -> str | None:
    """Returns the retry reason if `crop` is one colour or a gradient, otherwise None."""
    small = cv2.resize(crop, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA).astype(
        float
    )
    detail = small - small.mean(axis=0, keepdims=True) - small.mean(axis=1, keepdims=True)
    if detail.std(axis=(0, 1)).max() >= MIN_DETAIL:
        return None
    if small.mean() < DARK_LEVEL:
        return "too_dark"
    return "too_bright" if small.mean() > BRIGHT_LEVEL else "blurred"


def _clip_box(face: Face, image: np.ndarray) -> Box:
    corners = np.round([face.box[:2], face.box[:2] + face.box[2:]]).clip(0, image.shape[1::-1])
    (left, top), (right, bottom) = corners.astype(int).tolist()
    return left, top, right - left, bottom - top


def _find_removed_faces(
    cropper: FaceCropper, image: np.ndarray, picture: Picture, picture_faces: list[Face]
) -> list[Face]:
    """Returns the faces that are on the bars or the overlay of `image`."""
    if picture.image.shape == image.shape and picture.window_mask is None:
        return []
    return [
        face
        for face in cropper.finder.find_all_faces(image)
        if not picture.contains_center(face.box)
        and not any(is_same_face(face.box, other.box) for other in picture_faces)
    ]


def crop_frame_faces(
    cropper: FaceCropper, selection: FaceSelection, max_face_count: int, image: np.ndarray
) -> FrameFaces:
    """Raises TooManyFacesError above `max_face_count`, or if a face is outside the picture."""
    finder, picture = cropper.finder, cropper.get_picture(image)
    offset = np.array(picture.offset)
    found = [translate_face(face, offset) for face in finder.find_all_faces(picture.image)]
    removed_faces = _find_removed_faces(cropper, image, picture, found)
    faces = selection.select_faces(image, found + removed_faces, finder)
    is_first_only = selection.is_largest_only and selection.boxes is None
    counted_faces = faces[:1] if is_first_only else faces
    if any(face is removed for face, _ in counted_faces for removed in removed_faces):
        raise TooManyFacesError  # it is not from the camera, but a recogniser could use it
    if len(faces) > max_face_count:
        raise TooManyFacesError
    result = FrameFaces(image.shape)
    for face, box_index in faces:
        picture_face = translate_face(face, -offset)
        if min(_clip_box(picture_face, picture.image)[2:]) <= 0:
            continue
        inputs = cropper.crop_inputs(picture.image, picture_face, picture.window_area)
        if reason := detect_blank_crop(inputs[MAIN_INPUT]):
            result.blank_reason = reason
            continue
        region = cropper.locate_face(image, picture, picture_face)
        result.faces.append(FrameFace(face, _clip_box(face, image), box_index, inputs, region))
    return result

"""Scores a clip with the scene network on only a few of its faces, if that decides the label.

A pretrained detector's score is a scene term plus a texture term. The scene term is expensive, and
similar crops have similar values. The texture term is computed for every face.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from fastk.runtime.faces.inputs import Crop
from fastk.runtime.model import ScoreCrops
from fastk.runtime.prediction.captures import Capture
from fastk.runtime.prediction.decision import CaptureScores

THUMBNAIL_SIZE = 16  # pixels
MAX_DISTANCE = 16  # from a face to its nearest keyframe, in grey levels
MIN_KEYFRAME_COUNT = 4
SCENE_MARGIN = 2.5  # how far a scene term may be outside the range of similar keyframes, in logits


def _create_thumbnails(crops: Sequence[Crop], input_names: Sequence[str]) -> np.ndarray:
    """Returns float32 [crops, inputs, values]."""
    size = THUMBNAIL_SIZE, THUMBNAIL_SIZE
    thumbnails = [
        cv2.resize(crop.load_input(name), size, interpolation=cv2.INTER_AREA)
        for crop in crops
        for name in input_names
    ]
    return np.array(thumbnails, np.float32).reshape(len(crops), len(input_names), -1)


def select_keyframes(thumbnails: np.ndarray, shots: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Adds the face that is farthest from every keyframe, until none is beyond MAX_DISTANCE.

    The distance is the mean absolute difference in the input that differs most. It is infinite
    between shots. `shots` is the shot index of each face.

    Returns:
        The indices of the keyframes, and each one's distance to each face, [keyframes, faces].
    """
    keyframes: list[int] = []
    distances = []
    nearest = np.full(len(thumbnails), np.inf)
    while len(keyframes) < min(MIN_KEYFRAME_COUNT, len(nearest)) or nearest.max() > MAX_DISTANCE:
        keyframes.append(index := int(nearest.argmax()))
        difference = np.abs(thumbnails - thumbnails[index]).mean(axis=2).max(axis=1)
        distances.append(np.where(shots == shots[index], difference, np.inf))
        nearest = np.minimum(nearest, distances[-1])
        nearest[index] = -1  # so that identical faces do not select it again
    return keyframes, np.array(distances)


def _is_label_certain(lower: CaptureScores, upper: CaptureScores, threshold: float) -> bool:
    lower_result, upper_result = lower.decide(threshold), upper.decide(threshold)
    is_same = (lower_result.label, lower_result.reason) == (upper_result.label, upper_result.reason)
    return is_same and not lower.find_suspect_frames(threshold)


def score_clip(
    capture: Capture,
    crops: Sequence[Crop],
    input_names: Sequence[str],
    score_crops: ScoreCrops,
    score_textures: ScoreCrops,
    threshold: float,
) -> np.ndarray:
    """Returns the score of each crop: exact, or with the scene term of similar keyframes.

    Every score is exact if an error in the scene terms could change the label.

    Args:
        capture: A clip.
        crops: One for each of its detections.
        input_names: The inputs of a crop that are compared.
        score_crops: Returns exact scores.
        score_textures: Returns the scores without their scene term.
        threshold: The lowest live score.
    """
    shots = np.array([capture.get_shot_index(detection.frame) for detection in capture.detections])
    keyframes, distances = select_keyframes(_create_thumbnails(crops, input_names), shots)
    exact_scores = score_crops([crops[index] for index in keyframes])
    textures = score_textures(crops).astype(float)
    scenes = np.ma.masked_where(
        distances > MAX_DISTANCE,
        np.broadcast_to((exact_scores - textures[keyframes])[:, None], distances.shape),
    )
    lower = textures + scenes.min(axis=0).data - SCENE_MARGIN
    upper = textures + scenes.max(axis=0).data + SCENE_MARGIN
    scores = textures + np.ma.average(scenes, axis=0, weights=1 / (1 + distances) ** 2).data
    for values in (lower, upper, scores):
        values[keyframes] = exact_scores
    others = np.setdiff1d(np.arange(len(crops)), keyframes)
    bounds = CaptureScores(capture, lower), CaptureScores(capture, upper)
    if others.size and not _is_label_certain(*bounds, threshold):
        scores[others] = score_crops([crops[index] for index in others])
    return scores

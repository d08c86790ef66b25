"""Measures whether the evidence that a detector needs is visible: colour, the scene, the face."""

import cv2
import numpy as np

from fastk.runtime.faces.detectors import Face
from fastk.runtime.faces.geometry import TEMPLATE, crop_aligned_face

COLOR_SAMPLE_SIDE = 48  # pixels

SCENE_FACE_SIDE = 96  # pixels; the background is measured with the face at this size
SCENE_REGION = np.array([[-2.5, -2.5], [2.5, 0.4]])  # in face boxes from its centre, to the chin
HEAD_RADIUS = 1.0  # in face boxes; the ellipse contains the hair and the ears
FINE_SIGMA, COARSE_SIGMA, COARSE_STRIDE = 0.8, 6, 4  # pixels
MIN_BACKGROUND_AREA = 0.3  # in face boxes
MIN_COARSE_CONTRAST = 2.5  # grey levels

# Regions are left, top, right and bottom in the unit square of TEMPLATE.
FEATURE_PATCH_SIDE, FEATURE_MARGIN = 48, 0.35
FOREHEAD, MOUTH = (0.15, -0.3, 0.85, 0.15), (0.25, 0.62, 0.75, 0.92)
EYES = [(x - 0.15, 0.1, x + 0.15, 0.32) for x in TEMPLATE[:2].real]
NOISE_LEVEL = 8  # grey levels, added so that ratios of dark pixels are stable
REDNESS_RANGE = 0.25  # log(red / green) of skin, less that of a neutral cloth


def measure_color(image: np.ndarray) -> float:
    """Returns how far the most colourful 2% of pixels are from a single tint, in grey levels."""
    size = COLOR_SAMPLE_SIDE, COLOR_SAMPLE_SIDE
    pixels = cv2.resize(image, size).reshape(-1, 3).astype(np.float32)
    pixels -= pixels.mean(axis=0)
    _, axes = np.linalg.eigh(pixels.T @ pixels)  # the last axis is the tint
    return float(np.percentile(np.linalg.norm(pixels @ axes[:, :2], axis=1), 98))


def _compute_band_contrast(gray: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    """Returns the absolute difference of Gaussians at `sigma` and at twice it, within `weights`."""
    narrow, wide = (
        cv2.GaussianBlur(gray * weights, (0, 0), s) / (cv2.GaussianBlur(weights, (0, 0), s) + 1e-6)
        for s in (sigma, 2 * sigma)
    )
    return np.abs(narrow - wide)[weights > 0]


def measure_background_sharpness(image: np.ndarray, face: Face) -> float:
    """Returns the fine contrast around the head, as a fraction of the coarse contrast there.

    It is infinite if the background has no coarse contrast, since a plain wall hides no edge.
    """
    center, extent = face.box[:2] + face.box[2:] / 2, face.box[2:]
    corners = (center + extent * SCENE_REGION).clip(0, image.shape[1::-1]).astype(int)
    (left, top), (right, bottom) = corners
    scale = SCENE_FACE_SIDE / extent.min()
    width, height = np.round(scale * (corners[1] - corners[0])).astype(int)
    x = ((np.arange(width) + 0.5) / scale + left - center[0]) / extent[0]
    y = ((np.arange(height) + 0.5) / scale + top - center[1]) / extent[1]
    is_background = (x**2 + y[:, None] ** 2 > HEAD_RADIUS**2).astype(np.float32)
    if is_background.sum() < MIN_BACKGROUND_AREA * (scale * extent).prod():
        return np.inf
    region = cv2.cvtColor(image[top:bottom, left:right], cv2.COLOR_RGB2GRAY)
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    gray = cv2.resize(region, (width, height), interpolation=method).astype(np.float32)
    step = np.s_[::COARSE_STRIDE, ::COARSE_STRIDE]
    coarse = _compute_band_contrast(gray[step], is_background[step], COARSE_SIGMA / COARSE_STRIDE)
    if not coarse.size or (coarse_contrast := np.percentile(coarse, 95)) < MIN_COARSE_CONTRAST:
        return np.inf
    fine = _compute_band_contrast(gray, is_background, FINE_SIGMA)
    return float(np.percentile(fine, 98) / coarse_contrast)


def measure_feature_visibility(image: np.ndarray, face: Face) -> float:
    """Returns the brightness of the eyes or the redness of the mouth, whichever is higher.

    Both are relative to the forehead, so they are near 1 on any skin and near 0 under dark glasses
    and a mask. It is infinite for a face without landmarks.
    """
    if face.landmarks is None:
        return np.inf
    # Medians need no antialiasing, so a large face is subsampled before it is aligned.
    stride = max(1, int(min(*face.box[2:], *image.shape[:2])) // FEATURE_PATCH_SIDE)
    small = cv2.resize(image, None, fx=1 / stride, fy=1 / stride, interpolation=cv2.INTER_NEAREST)
    small_face = Face(face.box / stride, face.landmarks / stride)
    patch = crop_aligned_face(small, small_face, FEATURE_PATCH_SIDE, FEATURE_MARGIN)
    patch = patch + np.float32(NOISE_LEVEL)

    def select_pixels(region: tuple[float, ...]) -> np.ndarray:
        fractions = (np.array(region) + FEATURE_MARGIN) / (1 + 2 * FEATURE_MARGIN)
        left, top, right, bottom = np.round(FEATURE_PATCH_SIDE * fractions).astype(int)
        return patch[top:bottom, left:right].reshape(-1, 3)

    forehead, mouth = select_pixels(FOREHEAD), select_pixels(MOUTH)
    is_skin = forehead[:, 0] >= np.percentile(forehead[:, 0], 70)  # hair is darker
    skin_red, skin_green, _ = np.median(forehead[is_skin], axis=0)
    eye_brightness = np.sqrt(np.prod([np.median(select_pixels(eye)[:, 0]) for eye in EYES]))
    mouth_redness = np.percentile(np.log(mouth[:, 0] / mouth[:, 1]), 80)
    relative_redness = 1 + (mouth_redness - np.log(skin_red / skin_green)) / REDNESS_RANGE
    return float(max(eye_brightness / skin_red, relative_redness - 0.15))

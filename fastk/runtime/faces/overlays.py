"""Separates a camera's picture from the bars and the guide overlay that an app adds to it.

A detector takes either for the edge of a screen. Both are one flat colour, and end in a step.
"""

from dataclasses import dataclass

import cv2
import numpy as np

FLAT_TOLERANCE = 6  # grey levels that compression leaves in a flat colour
MIN_FLAT_FRACTION = 0.85  # of a bar or an overlay, which may have text or a logo in it
MIN_BAR_FRACTION = 0.01  # of the frame's side
MIN_STEP_FRACTION = 0.6  # of the first row of the picture, which differs from the bar
RINGING_WIDTH = 8  # pixels beside a step, in which compression disturbs a flat colour
MIN_PICTURE_SIDE = 32  # pixels
MASK_SIDE = 160  # pixels; the longer side of the thumbnail in which an overlay is detected
MIN_OVERLAY_FRACTION = 0.05  # of the frame's area
MAX_TEXT_FRACTION = 0.04  # of an overlay, which may have instructions on it
MIN_RECTANGLE_FILL = 0.9  # of its bounding box


@dataclass(frozen=True)
class Picture:
    """The part of a frame that comes from the camera.

    Attributes:
        image: RGB [H, W, 3]. Pixels under an overlay are extrapolated.
        offset: The x and y of its top left corner in the frame.
        window_area: If an overlay, or bars on both axes, hid the scene on every side, the area
            that is visible, in pixels. Bars on one axis only change the aspect ratio.
        window_mask: [H, W]; 0 under an overlay. None if there is no overlay.
    """

    image: np.ndarray
    offset: tuple[int, int] = (0, 0)
    window_area: float = np.inf
    window_mask: np.ndarray | None = None

    def contains_center(self, box: np.ndarray) -> bool:
        """Whether the centre of `box`, in the frame's coordinates, is on the camera's pixels."""
        x, y = np.floor(box[:2] + box[2:] / 2 - self.offset).astype(int).tolist()
        is_inside = 0 <= y < self.image.shape[0] and 0 <= x < self.image.shape[1]
        return is_inside and (self.window_mask is None or bool(self.window_mask[y, x]))


def _match_color(pixels: np.ndarray, color: np.ndarray, tolerance: int) -> np.ndarray:
    """Returns a mask [H, W] of the `pixels` [H, W, 3] that are within `tolerance` of `color`."""
    return cv2.inRange(pixels, color - float(tolerance), color + float(tolerance)) > 0


def _is_flat(pixels: np.ndarray, color: np.ndarray) -> bool:
    """Whether `pixels` [H, W, 3] were drawn in one colour. A real bezel has shading and noise."""
    return bool(_match_color(pixels, color, 1).mean() >= MIN_FLAT_FRACTION)


def _measure_top_bar(image: np.ndarray) -> int:
    """Returns the height of the bar at the top of `image`, or 0."""
    samples = image[:, :: max(1, image.shape[1] // MASK_SIDE)]
    color = np.median(samples[0], axis=0)
    if not _is_flat(samples[:1], color):
        return 0
    is_flat = _match_color(samples, color, FLAT_TOLERANCE).mean(axis=1) >= MIN_FLAT_FRACTION
    flat_height = int(is_flat.argmin())
    if flat_height < MIN_BAR_FRACTION * len(image):
        return 0
    # An overexposed wall is flat too, but ends at the outline of a head and not in a line.
    differences = np.abs(samples[flat_height : flat_height + 2 * RINGING_WIDTH] - color).max(axis=2)
    is_picture = differences > np.maximum(FLAT_TOLERANCE, differences.max(axis=0) / 3)
    steps = np.flatnonzero(is_picture[: RINGING_WIDTH + 1].mean(axis=1) >= MIN_STEP_FRACTION)
    is_bar = steps.size and _is_flat(samples[: flat_height // 2 + 1], color)
    return flat_height + int(steps[0]) if is_bar else 0


def _measure_bars(image: np.ndarray) -> tuple[int, int]:
    """Returns the heights of a pair of bars at the top and at the bottom of `image`, or zeros."""
    top, bottom = _measure_top_bar(image), _measure_top_bar(image[::-1])
    if not (top or bottom):
        return 0, 0
    # Beside a scene of its own colour a bar has no step, and is as high as the opposite bar.
    color = np.median(image[0 if top else -1], axis=0)
    top, bottom = top or bottom, bottom or top
    is_pair = _is_flat(image[: top // 2 + 1], color) and _is_flat(image[-bottom // 2 :], color)
    return (top, bottom) if is_pair and len(image) - top - bottom >= MIN_PICTURE_SIDE else (0, 0)


def _remove_bars(frame: np.ndarray) -> Picture:
    top, bottom = _measure_bars(frame)
    image = frame[top : len(frame) - bottom]
    left, right = _measure_bars(image.swapaxes(0, 1))
    image = image[:, left : image.shape[1] - right]
    if left and not top:  # the side bars hid the step of the others
        top, bottom = _measure_bars(image)
        image = image[top : len(image) - bottom]
    window_area = image.shape[0] * image.shape[1] if top and left else np.inf
    return Picture(np.ascontiguousarray(image), (left, top), window_area)


def _fit_rectangle(content: np.ndarray, contour: np.ndarray) -> np.ndarray | None:
    """Returns the mask of `contour` if it is a rectangle, with or without rounded corners."""
    window = cv2.fillConvexPoly(np.zeros_like(content), cv2.convexHull(contour), 1)
    _, _, width, height = cv2.boundingRect(contour)
    return window if cv2.contourArea(contour) >= MIN_RECTANGLE_FILL * width * height else None


def _fit_oval(content: np.ndarray, contour: np.ndarray) -> np.ndarray | None:
    """Returns the mask of an ellipse that contains `content` and follows much of its `contour`.

    Where the scene has the overlay's colour, the contour leaves the ellipse. So an ellipse is
    fitted to each of several arcs.
    """
    points = contour[:, 0]
    points = points[((points > 0) & (points < np.array(content.shape[::-1]) - 1)).all(axis=1)]
    if len(points) < MASK_SIDE // 4:
        return None
    arcs = (np.roll(points, -start, axis=0) for start in range(0, len(points), len(points) // 8))
    for arc in (points, *(arc[: len(arc) // 2] for arc in arcs)):
        ellipse = cv2.fitEllipseDirect(arc)
        if not np.isfinite(ellipse[1]).all() or max(ellipse[1]) > 4 * MASK_SIDE:
            continue
        window = cv2.ellipse(np.zeros_like(content), ellipse, 1, cv2.FILLED)
        rim = cv2.ellipse(np.zeros_like(content), ellipse, 1, 2)
        outside = content[window + rim == 0]
        inlier_fraction = rim[arc[:, 1], arc[:, 0]].mean()
        if (
            inlier_fraction >= MIN_FLAT_FRACTION
            and outside.sum() <= MAX_TEXT_FRACTION * outside.size
        ):
            return window
    return None


def _detect_window(image: np.ndarray) -> np.ndarray | None:
    """Returns the convex outline [points, 2] of the window in a flat overlay, if there is one."""
    corners = image[:: max(1, len(image) - 1), :: max(1, image.shape[1] - 1)].reshape(1, -1, 3)
    color = max(corners[0], key=lambda corner: _match_color(corners, corner, 1).sum())
    if _match_color(corners, color, 1).sum() < 2:
        return None
    stride = -(-max(image.shape[:2]) // MASK_SIDE)
    small = image[::stride, ::stride]
    content = cv2.medianBlur(np.uint8(1) * ~_match_color(small, color, FLAT_TOLERANCE), 3)
    if not 0 < content.mean() <= 1 - MIN_OVERLAY_FRACTION:
        return None
    contours, _ = cv2.findContours(content, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    contour = max(contours, key=cv2.contourArea)
    is_surrounded = _match_color(corners, color, 1).all()
    window = _fit_rectangle(content, contour) if is_surrounded else None
    if window is None and (window := _fit_oval(content, contour)) is None:
        return None
    is_overlay = window.mean() <= 1 - MIN_OVERLAY_FRACTION and _is_flat(
        small[window == 0][None], color
    )
    if not is_overlay or stride * min(cv2.boundingRect(window)[2:]) < MIN_PICTURE_SIDE:
        return None
    return stride * cv2.convexHull(cv2.findNonZero(window))[:, 0]


def _extrapolate_outside(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Replaces the pixels where `mask` [H, W] is 0 by a smooth continuation of the others."""
    size = image.shape[1::-1]
    small_size = [max(1, MASK_SIDE * side // (2 * max(size))) for side in size]
    small = cv2.resize(image, small_size, interpolation=cv2.INTER_AREA)
    is_hidden = cv2.resize(255 * mask, small_size, interpolation=cv2.INTER_AREA) < 255
    background = cv2.resize(
        cv2.inpaint(small, is_hidden.astype(np.uint8), 3, cv2.INPAINT_TELEA), size
    )
    return cv2.copyTo(image, mask, background)


def extract_picture(frame: np.ndarray) -> Picture:
    """Returns the RGB `frame` without its bars, cropped to the window of any guide overlay."""
    picture = _remove_bars(frame)
    if (outline := _detect_window(picture.image)) is None:
        return picture
    left, top, width, height = cv2.boundingRect(outline)
    image = picture.image[top : top + height, left : left + width]
    mask = cv2.fillConvexPoly(np.zeros(image.shape[:2], np.uint8), outline - [left, top], 1)
    margin = 2 * (max(picture.image.shape) // 80) + 3  # excludes a line that is drawn around it
    mask = cv2.erode(mask, np.ones((margin, margin), np.uint8), borderValue=[0])
    offset = picture.offset[0] + left, picture.offset[1] + top
    return Picture(_extrapolate_outside(image, mask), offset, float(mask.sum()), mask)

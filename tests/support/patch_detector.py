"""A face detector for drawn scenes. It needs no torch, so a served export can import it."""

import cv2

from fastk.runtime.faces.detector_types import register_detector
from fastk.runtime.faces.detectors import Face


@register_detector
class Patches:
    """Each bright patch on black is a face. The smallest comes first."""

    def detect(self, image):
        _, _, stats, _ = cv2.connectedComponentsWithStats((image.max(axis=2) > 30).astype("uint8"))
        boxes = sorted((box for box in stats[1:] if box[4] > 50), key=lambda box: box[4])
        return [Face(box[:4].astype(float)) for box in boxes]

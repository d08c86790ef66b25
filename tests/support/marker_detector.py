"""A face detector for rendered heads. It needs no torch, so a served export can import it."""

import cv2
import numpy as np

from fastk.runtime.faces.detector_types import register_detector
from fastk.runtime.faces.detectors import Face
from support.patch_detector import Patches


@register_detector
class Markers(Patches):
    """Each bright patch on black with five green markers is a face, and those its landmarks."""

    def detect(self, image):
        red, green, blue = cv2.split(image)
        greenness = cv2.subtract(green, cv2.max(red, blue))
        is_marker = greenness > max(8, greenness.max() // 2)
        centers = cv2.connectedComponentsWithStats(is_marker.astype("uint8"))[3][1:]
        faces = []
        for face in super().detect(image):
            corner, extent = face.box.reshape(2, 2)
            points = centers[((centers >= corner) & (centers <= corner + extent)).all(axis=1)]
            if len(points) == 5:
                points = sorted(points.tolist(), key=lambda point: point[1])
                landmarks = [*sorted(points[:2]), points[2], *sorted(points[3:])]
                faces.append(Face(face.box, np.array(landmarks)))
        return faces

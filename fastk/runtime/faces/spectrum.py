"""The spectrum of a face at the camera's own resolution, which keeps a screen's pixel grid."""

import cv2
import numpy as np

from fastk.runtime.faces.detectors import Face

BAND_COUNT = 3  # horizontal bands of the face, stored as the channels of an image
TILE_ROW_COUNT, TILE_COLUMN_COUNT = 6, 6
# Left, top, right and bottom, as fractions of the face's box. It excludes most hair and clothing.
SKIN_REGION = np.array([[0.05, 0.1], [0.95, 0.95]])
POWER_FLOOR = 16  # about the power of rounding to 8 bits; weaker bins are noise
LEVELS_PER_NAT = 20  # of the logarithm of the power, as it is stored in uint8


def compute_face_spectrum(frame: np.ndarray, face: Face, size: int) -> np.ndarray:
    """Returns the mean log power spectrum of unscaled `size` x `size` tiles of the face.

    The result is uint8 [size, size, BAND_COUNT], with the zero frequency at index 0.
    """
    missing_rows, missing_columns = (max(0, size - side) for side in frame.shape[:2])
    if missing_rows or missing_columns:
        frame = cv2.copyMakeBorder(frame, 0, missing_rows, 0, missing_columns, cv2.BORDER_REPLICATE)
    start, stop = face.box[:2] + face.box[2:] * SKIN_REGION
    centered = (start + stop - size) / 2  # a face that is smaller than a tile is in its middle
    bounds = np.minimum(start, centered), np.maximum(stop - size, centered)
    first, last = np.clip(bounds, 0, np.array(frame.shape[1::-1]) - size)
    lefts = np.linspace(first[0], last[0], TILE_COLUMN_COUNT).astype(int)
    tops = np.linspace(first[1], last[1], TILE_ROW_COUNT).astype(int)
    tiles = np.concatenate([frame[y : y + size, x : x + size] for y in tops for x in lefts])
    gray = cv2.cvtColor(tiles.astype(np.float32), cv2.COLOR_RGB2GRAY).reshape(-1, size, size)
    gray -= gray.mean(axis=(1, 2), keepdims=True)
    gray *= np.outer(np.hanning(size), np.hanning(size)).astype(np.float32)
    transforms = np.stack([cv2.dft(tile, flags=cv2.DFT_COMPLEX_OUTPUT) for tile in gray])
    power = transforms[..., 0] ** 2 + transforms[..., 1] ** 2
    log_power = np.log(1 + power / POWER_FLOOR).reshape(BAND_COUNT, -1, size, size).mean(axis=1)
    return cv2.convertScaleAbs(log_power.transpose(1, 2, 0), alpha=LEVELS_PER_NAT)

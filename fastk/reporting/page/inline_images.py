"""Embeds images in an HTML page, so that it needs no other file."""

from base64 import b64encode
from io import BytesIO

import numpy as np
from PIL import Image


def encode_data_url(image: np.ndarray) -> str:
    """Encodes an RGB uint8 image, [H, W, 3], as a JPEG data URL."""
    file = BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"

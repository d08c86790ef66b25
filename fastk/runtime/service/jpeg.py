"""Encodes the images in the service's answers."""

from base64 import b64encode
from io import BytesIO

from PIL import Image


def encode_data_url(image: Image.Image, quality: int) -> str:
    """Returns `image` as a JPEG in a data URL."""
    buffer = BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"

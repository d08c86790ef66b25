"""Image files as cameras and editors save them."""

import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms
from pillow_heif import register_heif_opener

from fastk.runtime.media.discovery import is_media
from fastk.runtime.media.images import MAX_PIXELS, ImageReader, UnreadableError

register_heif_opener()  # to write the files

RGB = np.dstack([*np.meshgrid(np.arange(48) * 5, np.arange(32) * 7), np.full((32, 48), 90)])
RGB = RGB.astype(np.uint8)
GREY = RGB[..., 0]


def read(name):
    assert is_media(Path(name))
    ((_, image),) = ImageReader(Path(name)).read_frames({0})
    assert image.dtype == np.uint8
    return image.astype(int)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("a.JPG", "CMYK"), ("a.tif", "CMYK"), ("a.png", "RGBA"), ("a.webp", "RGBA")),
        *(("é 1.webp", "RGB"), ("a.HEIC", "RGB"), ("a.heif", "RGBA"), ("a.avif", "RGB")),
        *(("a.bmp", "RGB"), ("a.ppm", "RGB"), ("a.gif", "RGB")),
    ],
)
def test_colour_formats_give_the_same_image(name, mode):
    Image.fromarray(RGB).convert(mode).save(name)
    assert np.abs(read(name) - RGB).mean() < 5


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
@pytest.mark.parametrize("grey", [GREY, GREY.astype(np.uint16) * 257], ids=["8", "16"])
def test_grey_fills_three_channels_at_any_depth(name, grey):
    cv2.imwrite(name, grey)
    assert np.array_equal(read(name), np.dstack([GREY] * 3))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ppm"])
def test_16_bit_colour_is_scaled(name):
    cv2.imwrite(name, RGB[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(read(name), RGB)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.heic", "a.avif", "a.tif"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, RGB[:, ::-1]), (3, RGB[::-1, ::-1]), (6, np.rot90(RGB)), (8, np.rot90(RGB, -1))],
)
def test_orientation_tag_is_applied_once(name, orientation, stored):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored).save(name, exif=exif.tobytes())
    assert np.abs(read(name) - RGB).mean() < 5


def test_first_image_of_a_phones_multi_picture_jpeg_is_read():
    Image.fromarray(RGB).save("a.jpg", "MPO", save_all=True, append_images=[Image.fromarray(GREY)])
    assert np.abs(read("a.jpg") - RGB).mean() < 4


def test_image_of_unknown_range_is_refused():
    cv2.imwrite("a.tif", GREY.astype(np.float32))
    with pytest.raises(UnreadableError, match="32-bit"):
        read("a.tif")


@pytest.mark.parametrize(("width", "cause"), [(MAX_PIXELS + 1, "pixels"), (100, "truncated")])
def test_image_past_the_limit_is_refused_by_its_header(width, cause):
    def encode_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = encode_chunk(b"IHDR" + struct.pack(">IIBBBBB", width, 1, 8, 0, 0, 0, 0))
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT"))
    with pytest.raises(UnreadableError, match=cause):
        read("a.png")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.heic", "a.bmp"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.6])
def test_truncated_image_is_refused_and_never_filled_in(name, kept):
    Image.fromarray(RGB).save(name)
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(UnreadableError, match=r"\w"):
        read(name)


def test_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # Swapping two tags' names makes a profile whose first channel is blue.
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    Image.fromarray(RGB[..., ::-1]).save("a.png", icc_profile=swapped)
    assert np.abs(read("a.png") - RGB).max() <= 2


def test_heic_opens_without_a_registered_plugin():
    Image.new("RGB", (64, 48)).save("a.heic")
    code = "from pathlib import Path; from fastk.runtime.media.images import ImageReader; "
    code += "print(dict(ImageReader(Path('a.heic')).read_frames({0}))[0].shape)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(48, 64, 3)\n"

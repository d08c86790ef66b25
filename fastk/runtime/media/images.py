"""Image files as sequences of upright RGB frames."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

MAX_PIXELS = 178_956_970  # of an image or a frame; Pillow refuses more itself
MAX_FRAMES = 250_000  # over two hours at 30 a second
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "AVIF", "TIFF", "GIF", "PPM")
MAX_ANIMATION_PIXEL_FACTOR = 10  # all frames together, relative to the limit for one image
THUMBNAIL_SIZE = 32  # pixels a side
DEFAULT_FRAME_MILLISECONDS = 100  # as in browsers, for a frame whose duration is 0 or missing

HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


class UnreadableError(Exception):
    """A file holds no image that can be decoded."""


class TooLargeError(UnreadableError):
    """A file is over one of its limits."""


@dataclass(frozen=True)
class MediaLimits:
    """The largest file that is decoded.

    `check_cancelled` is called for each frame and packet, and may raise to stop the decoding.
    """

    pixels: int = MAX_PIXELS  # of an image
    video_pixels: int = MAX_PIXELS  # of a video's frame
    frames: int = MAX_FRAMES
    seconds: float = float("inf")
    check_cancelled: Callable[[], None] = lambda: None


def _open_image(source: Path | IO[bytes]) -> Image.Image:
    try:
        return Image.open(source, formats=IMAGE_FORMATS)
    except UnidentifiedImageError:
        with source.open("rb") if isinstance(source, Path) else nullcontext(source) as file:
            file.seek(0)
            if file.read(12)[8:] not in HEIF_BRANDS:
                raise
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return Image.open(source, formats=["HEIF"])


def _convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Applies a colour profile, such as a phone's Display P3. Viewers ignore a broken one too."""
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(OSError, ImageCms.PyCMSError):
            source_profile = ImageCms.ImageCmsProfile(BytesIO(profile))
            if "srgb" not in ImageCms.getProfileDescription(source_profile).lower():
                srgb = ImageCms.createProfile("sRGB")
                return (
                    ImageCms.profileToProfile(image, source_profile, srgb, outputMode="RGB")
                    or image
                )
    return image


def to_rgb(image: Image.Image) -> np.ndarray:
    """Returns 8-bit sRGB [H, W, 3], composited on white where `image` is transparent."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # `convert` would clip
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed white. Save it with 8 or 16 bits")
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    image = _convert_to_srgb(image, profile)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


@dataclass(frozen=True)
class Frame:
    """One frame of a file that is decoded in order. Its pixels are converted on request."""

    thumbnail: np.ndarray  # [THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3]
    read_pixels: Callable[[], np.ndarray]  # upright RGB


class ImageReader:
    """Reads an image file, an animation or a PIL image, rotated by its EXIF orientation."""

    is_truncated = False  # a truncated image is unreadable

    def __init__(
        self, source: Path | IO[bytes] | Image.Image, limits: MediaLimits | None = None
    ) -> None:
        self.source, self.limits = source, limits or MediaLimits()

    def _create_pixel_limit_error(self) -> TooLargeError:
        return TooLargeError(f"it has over {self.limits.pixels:,} pixels. Scale it down")

    @contextmanager
    def _open_source(self) -> Iterator[Image.Image]:
        try:
            if isinstance(self.source, Image.Image):
                position = self.source.tell()
                yield self.source
                self.source.seek(position)
            else:
                with _open_image(self.source) as image:
                    yield image
        except Image.DecompressionBombError:
            raise self._create_pixel_limit_error() from None
        except UnidentifiedImageError:
            raise UnreadableError("the image is damaged, or its format is not supported") from None
        except ModuleNotFoundError:  # pillow-heif is an extra of fastk-runtime
            raise UnreadableError("a HEIC image needs: pip install pillow-heif") from None
        except MemoryError, TooLargeError:
            raise
        except Exception as error:  # each Pillow format raises different exception types
            raise UnreadableError(getattr(error, "strerror", None) or str(error)) from error

    def has_valid_header(self) -> bool:
        """Whether its header is an image's."""
        with suppress(UnreadableError), self._open_source():
            return True
        return False

    @cached_property
    def _length(self) -> int:
        with self._open_source() as image:  # a phone's JPEG or HEIC may hold extra, hidden images
            length = 1 if image.format in ("MPO", "HEIF") else getattr(image, "n_frames", 1)
            if (pixels := image.width * image.height) > self.limits.pixels:
                raise self._create_pixel_limit_error()
            if (
                length > self.limits.frames
                or length * pixels > MAX_ANIMATION_PIXEL_FACTOR * self.limits.pixels
            ):
                raise TooLargeError("the animation is too large. Save it as a video")
            return length

    def __len__(self) -> int:
        return self._length

    @cached_property
    def frame_durations(self) -> np.ndarray:
        """How long each frame is shown, in seconds."""
        milliseconds = np.full(len(self), float(DEFAULT_FRAME_MILLISECONDS))
        if len(self) > 1:
            with self._open_source() as image:
                for index in range(len(self) if image.format != "TIFF" else 0):
                    self.limits.check_cancelled()
                    image.seek(index)
                    image.load()  # WebP and AVIF set `duration` only when they decode
                    milliseconds[index] = image.info.get("duration") or DEFAULT_FRAME_MILLISECONDS
        return milliseconds / 1000

    def convert_frame(self, image: Image.Image) -> np.ndarray:
        return to_rgb(image)

    def read_frames(self, frame_indices: Collection[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the index and the RGB pixels of each of those frames that exists, in order."""
        indices = sorted(index for index in frame_indices if index < len(self))
        with self._open_source() as image:
            for index in indices:
                self.limits.check_cancelled()
                if len(self) > 1:
                    image.seek(index)
                if image.width * image.height > self.limits.pixels:  # a TIFF's pages may differ
                    raise self._create_pixel_limit_error()
                is_rotated = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
                yield (
                    index,
                    self.convert_frame(ImageOps.exif_transpose(image) if is_rotated else image),
                )

    def iterate_frames(self) -> Iterator[Frame]:
        for _, image in self.read_frames(range(len(self))):
            thumbnail = cv2.resize(
                image, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA
            )
            yield Frame(thumbnail, image.view)

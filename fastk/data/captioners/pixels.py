"""The base class of captioners whose input is the image."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from more_itertools import chunked

from fastk.cache.claims import fill_missing_entries
from fastk.cache.keys import hash_code, is_plugin, serialize_settings
from fastk.cache.storage import Cache
from fastk.data.dataset import reject_many_empty_captions
from fastk.data.synthetic import generate_probe_images
from fastk.runtime.common.progress import create_progress_bar
from fastk.runtime.faces.inputs import Crop

PROBE_SIZE = 224


class PixelCaptioner(ABC):
    """Caches the captions of `describe`, which a subclass implements.

    `describe` gets only pixels, never a file name or a label, and gets each distinct image once.

    Args:
        settings: Everything besides the pixels that affects a caption. It is in the cache key.
        batch_size: The largest number of images in one call of `describe`.
    """

    caches_captions = True  # whether captions are cached; False at prediction, for privacy

    def __init__(self, settings: object, batch_size: int) -> None:
        self.settings = settings
        self.batch_size = batch_size

    @cached_property
    def cache(self) -> Cache:
        """A plugin's cache is also keyed by its attributes and its caption of a fixed image."""
        key_parts = [hash_code(type(self)), serialize_settings(self.settings)]
        if is_plugin(sys.modules[type(self).__module__]):
            key_parts.append(serialize_settings(vars(self)))
            (image,) = generate_probe_images(PROBE_SIZE)
            first, second = self.describe([image, image.copy()])
            # A stochastic captioner's output cannot be part of the key.
            key_parts.append(first if first == second else None)
        return Cache("captions", *key_parts)

    @abstractmethod
    def describe(self, images: list[np.ndarray]) -> list[str]:
        """Returns one sentence for each uint8 RGB image [H, W, 3]."""

    def check(self) -> None:  # noqa: B027
        """Raises if captioning cannot succeed. It is called before any face is cropped."""

    def caption(self, crops: Sequence[Crop]) -> list[str]:
        """Returns one sentence for each crop, from the cache where possible. A few may be empty."""
        crops_by_digest = {crop.content: crop for crop in crops}
        captions = {
            key: text for key in crops_by_digest if (text := self.cache.get_text(key)) is not None
        }
        uncached_keys = [key for key in crops_by_digest if key not in captions]
        empty_paths = [
            crops_by_digest[key].path for key, text in captions.items() if not text.strip()
        ]
        reject_many_empty_captions(empty_paths, len(crops_by_digest))

        def caption_batch(keys: Sequence[str]) -> None:
            texts = self.describe([crops_by_digest[key].image for key in keys])
            for key, text in zip(keys, texts, strict=True):
                if not text.strip():
                    empty_paths.append(crops_by_digest[key].path)
                if self.caches_captions:
                    self.cache.put_text(key, text)
                captions[key] = text
            reject_many_empty_captions(empty_paths, len(crops_by_digest))

        with create_progress_bar("Captioning", len(uncached_keys), "crop") as bar:
            if self.caches_captions:
                fill_missing_entries(
                    self.cache, uncached_keys, self.batch_size, caption_batch, bar.update
                )
            else:
                for keys in chunked(uncached_keys, self.batch_size):
                    caption_batch(keys)
                    bar.update(len(keys))
        for key in crops_by_digest.keys() - captions.keys():  # another process captioned these
            captions[key] = self.cache.require(key, "text").tobytes().decode()
        return [captions[crop.content] for crop in crops]

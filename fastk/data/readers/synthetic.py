"""A synthetic dataset for the demo, since the licensed datasets cannot be distributed."""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from fastk.cache.keys import hash_code
from fastk.cache.storage import Cache
from fastk.data.synthetic import CAMERAS, shoot
from fastk.data.synthetic_planes import render_plane
from fastk.errors import UserError
from fastk.registry import DATASETS
from fastk.runtime.common.files import hash_file
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.datasets.reader import Reader
from fastk.runtime.modalities import MODALITIES, PIXEL_TARGET, PLANES, RGB
from fastk.structures import PlaneSource, Sample

CAPTURE_ATTACKS = ("", "", "print", "replay")  # of each subject; empty is live


def _ensure_file(cache: Cache, name: str, render: Callable[[], bytes]) -> Path:
    """Returns the file `name` in `cache`, after writing it if it is missing or damaged."""
    path, key = cache.directory / name, hash_values(name)
    if not path.exists() or cache.get_text(key) != hash_file(path):
        cache.write(path, render())
        cache.put_text(key, hash_file(path))
    return path


@DATASETS.register_module("synthetic")
class Synthetic(Reader):
    """Drawn faces from four simulated cameras, written into the cache. One sample per image.

    Args:
        subjects: The number of people for each camera. Each gives two live images, a print and
            a replay.
        size: The images' width and height in pixels.
        seed: Seeds the faces' appearance.
        subtle: With False, attack artefacts have full strength, and any method detects them.
        cue: The only modality that separates the classes: "rgb", "depth" or "ir". Each sample then
            has depth and infrared, and a live one a pixel target. With None, there is only colour.
    """

    notes = (
        "The data is synthetic: drawn faces and simulated attacks. It tests the pipeline only.",
    )

    _cache: Cache

    def __init__(
        self,
        subjects: int = 6,
        size: int = 224,
        seed: int = 0,
        subtle: bool = True,
        cue: str | None = None,
    ) -> None:
        if cue not in (None, *MODALITIES):
            raise UserError(f"synthetic has {cue=}; expected None or one of {MODALITIES}.")
        self.cue = cue
        self.subjects = subjects
        self.size = size
        self.seed = seed
        self.subtle = subtle

    def read(self) -> list[Sample]:
        code = hash_code(shoot, render_plane)
        cache = Cache("synthetic", code, self.size, self.seed, self.subtle, self.cue)
        Synthetic._cache = cache  # keeps the files locked against eviction after this reader ends
        samples = []
        for (camera_index, camera), person, (take, attack) in product(
            enumerate(CAMERAS), range(self.subjects), enumerate(CAPTURE_ATTACKS)
        ):
            subject = f"{camera.name}_{person}"
            stem = f"{camera.name}/{attack or 'live'}/{subject}/{take}"
            identity = (self.seed, camera_index, person)
            visible_attack = attack if self.cue in (None, RGB) else ""
            render = partial(shoot, camera, identity, take, visible_attack, self.size, self.subtle)
            path = _ensure_file(cache, f"{stem}.jpg", render)
            planes = []
            for name in PLANES if self.cue else ():
                if not (attack and name == PIXEL_TARGET):
                    is_flat = bool(attack) and name == self.cue
                    render = partial(render_plane, name, identity, take, is_flat, self.size)
                    planes.append(
                        PlaneSource(name, _ensure_file(cache, f"{name}/{stem}.png", render))
                    )
            video = f"{subject}_{take}"
            samples.append(
                Sample(path, not attack, attack, camera.name, subject, video, planes=tuple(planes))
            )
        return samples

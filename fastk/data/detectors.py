"""The `Face` record for detector plugins, and the cache of a detector's results."""

import sys
from importlib.metadata import version

import numpy as np

from fastk.cache.keys import hash_code, is_plugin, serialize_settings
from fastk.cache.storage import Cache
from fastk.data.synthetic import generate_probe_images
from fastk.runtime.faces.detectors import Face, FaceFinder

__all__ = ["Face", "open_detector_cache"]


def open_detector_cache(finder: FaceFinder, kind: str, *settings: object) -> Cache:
    """Returns a cache keyed by the detector and `settings`. A plugin is run on fixed images too."""
    detector_code = hash_code(finder.factory)
    if not is_plugin(sys.modules[finder.factory.__module__]):
        # Every copy of YuNet's file has the same checksum, so its path is left out.
        detector_settings = finder.settings | {"file": None, "runtime": version("onnxruntime")}
        return Cache(kind, detector_code, detector_settings, *settings)
    large_face = generate_probe_images(320)[0]
    small_face = np.pad(generate_probe_images(128)[0], [(40, 72), (160, 32), (0, 0)])
    coordinates = [
        np.ravel(points)
        for face in (*finder(large_face), *finder(small_face))
        for points in (face.box, face.landmarks)
        if points is not None
    ]
    output = np.concatenate([[], *coordinates])
    return Cache.from_behavior(
        kind, output, detector_code, serialize_settings(finder.settings), *settings
    )

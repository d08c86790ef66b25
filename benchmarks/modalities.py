"""Times training batches and cropping with three modalities, each against RGB alone.

python benchmarks/modalities.py [--crops N ...]

The data is generated. Times are CPU times, and each row runs in a new process.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
from tabulate import tabulate

from fastk.batching.feature_cache import FeatureCache
from fastk.cache.storage import Cache
from fastk.common import device as devices
from fastk.common.patching import patch_attribute
from fastk.config.loading import load_config
from fastk.data.dataset import PreparedSet
from fastk.data.file_cropper import FileCropper, Frames
from fastk.data.views import Views
from fastk.engine.steps.training_data import TrainingData
from fastk.models.fas_model import FASModel
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.faces.inputs import MAIN_INPUT, Crop
from fastk.structures import MODALITIES, PlaneSource, Sample

SIZE, BATCH_SIZE, BATCH_COUNT, FILE_COUNT = 224, 32, 30, 10
FRAME_SHAPES = (480, 640), (2160, 3840)  # the planes are always 480 rows high


def write_crops(crop_count: int, plane_names: Sequence[str]) -> PreparedSet:
    """Fills a crop cache with noise, as `FileCropper` would."""
    cache, rng = Cache("crops"), np.random.default_rng(0)
    arrays = {
        name: rng.integers(256, size=(SIZE, SIZE, 3 if name == MAIN_INPUT else 1), dtype=np.uint8)
        for name in (MAIN_INPUT, *plane_names)
    }
    crops = []
    for key in map(hash_values, range(crop_count)):
        cache.put(key, **arrays)
        crops.append(
            Crop(partial(cache.require_entry, key), key, Path(), 0, planes=(*plane_names,))
        )
    samples = [Sample(Path(), index % 2 == 0) for index in range(crop_count)]
    return PreparedSet(samples, crops, np.arange(crop_count), [])


def time_batches(modalities: Sequence[str], crop_count: int, budget: int) -> tuple[float, float]:
    """Returns the milliseconds of one augmented batch, and the peak megabytes of the process."""
    options = {"model.backbone.pretrained": None, "model.backbone.input_size": SIZE}
    config = load_config("ssdg/ocim_leave_o", options | {"model.modalities": [*modalities]})
    views = Views(load_config("vit/ocim_leave_o").augment.pipelines)
    with (
        tempfile.TemporaryDirectory() as directory,
        patch_attribute(devices, "get_memory_budget", lambda device: budget),
    ):
        os.environ["FASTK_CACHE"] = directory
        prepared = write_crops(crop_count, modalities[1:])
        data = TrainingData(prepared, FeatureCache(FASModel(**config.model)), views, [""])
        rows = np.random.default_rng(0).integers(crop_count, size=(BATCH_COUNT, BATCH_SIZE))
        read_batch = data.create_reader(rows, np.zeros_like(rows))
        start = time.process_time()
        for index in range(BATCH_COUNT):
            read_batch(index)
        seconds = (time.process_time() - start) / BATCH_COUNT
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return 1e3 * seconds, bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def time_cropping(modalities: Sequence[str], shape: tuple[int, int]) -> float:
    """Returns the milliseconds to decode, crop and cache one capture, without face detection."""
    rng = np.random.default_rng(0)
    config = {"protocol": {"crop": {"detector": {"type": "WholeImage"}}}}
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FASTK_CACHE"] = directory
        planes = [PlaneSource(name, Path(directory, f"{name}.png")) for name in modalities[1:]]
        for plane in planes:
            plane_shape = 480, 480 * shape[1] // shape[0]
            cv2.imwrite(plane.path, rng.integers(500, 540, plane_shape, np.uint16))
        paths = [Path(directory, f"{index}.jpg") for index in range(FILE_COUNT + 1)]
        for path in paths:
            cv2.imwrite(
                path, cv2.resize(rng.integers(256, size=(90, 160, 3), dtype=np.uint8), shape[::-1])
            )
        cropper = FileCropper.from_config(config, SIZE, plane_names=modalities[1:])
        cropper.crop_file(paths.pop(), Frames(1), planes=planes)  # which also opens the cache
        start = time.process_time()
        for path in paths:
            cropper.crop_file(path, Frames(1), planes=planes)
        return 1e3 * (time.process_time() - start) / FILE_COUNT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crops", type=int, nargs="+", default=[200, 3000])
    crop_counts = parser.parse_args().crops
    cases = [("in memory", crop_counts[0], 2**40), *(("from disk", n, 0) for n in crop_counts)]
    variants = MODALITIES[:1], MODALITIES
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, crop_count, budget in cases:
            (rgb_ms, rgb_mb), (all_ms, all_mb) = (
                pool.submit(time_batches, names, crop_count, budget).result() for names in variants
            )
            label = f"A batch of {BATCH_SIZE}, of {crop_count:,} crops {name}"
            rows.append([label, rgb_ms, all_ms, all_ms / rgb_ms, rgb_mb, all_mb])
    for shape in FRAME_SHAPES:
        rgb_ms, all_ms = (time_cropping(names, shape) for names in variants)
        rows.append([f"Cropping {shape[1]} x {shape[0]}", rgb_ms, all_ms, all_ms / rgb_ms])
    headers = "Job", "RGB, ms", "Three, ms", "Ratio", "RGB, peak MB", "Three, peak MB"
    print(tabulate(rows, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()

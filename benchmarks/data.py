"""Times manifest splitting and video cropping, each against a naive baseline.

python benchmarks/data.py manifest [--rows N]
python benchmarks/data.py videos DIRECTORY [--every-frame]
"""

import argparse
import csv
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import cv2
from tabulate import tabulate

from fastk.data.file_cropper import FileCropper, Frames
from fastk.data.splits.protocol import Protocol
from fastk.runtime.datasets.configs import make_dataset_config
from fastk.runtime.faces.detectors import YuNet
from fastk.runtime.faces.geometry import crop_aligned_face
from fastk.runtime.media.discovery import is_video, walk_files
from fastk.runtime.media.video import VideoReader
from fastk.structures import Sample

SIZE, MARGIN = 224, 0.37
FRAMES = {"OCIM training": Frames(1, 6), "OCIM testing": Frames(2, 6), "own data": Frames(8)}
Job = Callable[[], object]


def time_job(job: Job) -> tuple[float, float, float]:
    """Returns wall seconds, CPU seconds and peak megabytes of `job`, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["FASTK_CACHE"] = cache_directory
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        result = job()  # referenced, so that its deallocation is not timed
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = time.process_time() - cpu_start
    del result
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return wall_seconds, cpu_seconds, peak_bytes / 1e6


def compare_jobs(title: str, jobs: dict[str, Job], repeats: int) -> None:
    """Runs `jobs` interleaved, each in a new process, and prints each one's fastest run."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rounds = [
            [pool.submit(time_job, job).result() for job in jobs.values()] for _ in range(repeats)
        ]
    best = dict(zip(jobs, map(min, zip(*rounds, strict=True)), strict=True))
    fastk_run = best["fastk"]
    rows = [
        (name, *run, run[0] / fastk_run[0], run[1] / fastk_run[1]) for name, run in best.items()
    ]
    headers = [title, "Wall s", "CPU s", "Peak MB", "Wall / fastk's", "CPU / fastk's"]
    print(tabulate(rows, headers, floatfmt=("", ".2f", ".2f", ".0f", ".1f", ".1f")), end="\n\n")


def write_manifest(directory: Path, row_count: int) -> Path:
    """Writes empty files like CelebA-Spoof's: 60 for each subject, a third of them live."""
    with (manifest := directory / "manifest.csv").open("w") as file:
        file.write("path,label,attack,domain,subject,video\n")
        for row in range(row_count):
            subject = row // 60
            label = "spoof" if row % 3 else "live"
            name = f"cam{subject % 4}/{subject}/{label}/{row:06}.jpg"
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).touch()
            attack = "print" if row % 3 else ""
            file.write(f"{name},{label},{attack},cam{subject % 4},p{subject},p{subject}{label}\n")
    return manifest


def split_baseline(manifest: Path) -> object:
    with manifest.open() as file:
        samples = [
            Sample(manifest.parent / row.pop("path"), row.pop("label") == "live", **row)
            for row in csv.DictReader(file)
        ]
    held_out = set(sorted({sample.subject for sample in samples})[::5])
    return [
        [sample for sample in samples if (sample.subject in held_out) == is_held_out]
        for is_held_out in (False, True)
    ]


def split_with_fastk(manifest: Path) -> object:
    frames = {"count": 1}
    return Protocol({"data": make_dataset_config(manifest)}, {}, frames, frames).partition("data")


def crop_baseline(videos: Mapping[Path, int], frames: Frames, every_frame: bool) -> None:
    """Decodes each video once with OpenCV, given its frame count, and discards the crops."""
    detector = YuNet()
    for video, length in videos.items():
        capture = cv2.VideoCapture(str(video))
        frame_indices = [frames.start + i * length // frames.count for i in range(frames.count)]
        for index in range(length):
            image = capture.read()[1]
            if every_frame or index in frame_indices:
                detector.splits = (max(image.shape),)
                image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
                for face in detector.detect(image)[:1]:
                    crop_aligned_face(image, face, SIZE, MARGIN)


def crop_with_fastk(videos: Mapping[Path, int], frames: Frames) -> object:
    config = {"protocol": {"crop": {"detector": {"type": "YuNet"}, "margin": MARGIN}}}
    return FileCropper.from_config(config, SIZE).crop_files(dict.fromkeys(videos, frames))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    tasks = parser.add_subparsers(dest="task", required=True)
    tasks.add_parser("manifest").add_argument("--rows", type=int, default=600_000)
    videos_parser = tasks.add_parser("videos")
    videos_parser.add_argument("directory", type=Path, help="contains videos of faces")
    videos_parser.add_argument(
        "--every-frame", action="store_true", help="add the slowest baseline"
    )
    arguments = parser.parse_args()

    if arguments.task == "manifest":
        with tempfile.TemporaryDirectory() as directory:
            manifest = write_manifest(Path(directory), arguments.rows)
            jobs = {
                "fastk": partial(split_with_fastk, manifest),
                "no checks": partial(split_baseline, manifest),
            }
            compare_jobs(f"{arguments.rows:,} rows", jobs, arguments.repeats)
        return
    videos = {
        path: len(VideoReader(path)) for path in walk_files(arguments.directory) if is_video(path)
    }
    for name, frames in FRAMES.items():
        jobs = {
            "fastk": partial(crop_with_fastk, videos, frames),
            "decode all, detect in those": partial(crop_baseline, videos, frames, False),
        }
        if arguments.every_frame and name == "own data":
            jobs["decode all, detect in all"] = partial(crop_baseline, videos, frames, True)
        compare_jobs(
            f"{len(videos)} videos, {name}: {frames.count} frames", jobs, arguments.repeats
        )


if __name__ == "__main__":
    main()

"""Times CCPE from synthetic videos to a table of four targets and three seeds.

python benchmarks/table.py cold     # one run from an empty cache, stage by stage
python benchmarks/table.py sweep    # the table from cached crops, beside 12 runs of a stock script

On a GPU, the model, the video counts and the schedule are OCIM's. On a CPU they are reduced. The
weights of the model are random, and those of the captioner are downloaded.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import numpy as np
import torch

from fastk.data.captioners.image_text import SMALL_MODEL
from fastk.data.synthetic import draw_face
from fastk.profiling.latency import CAPTION

BENCHMARK_DIRECTORY = Path(__file__).absolute().parent
CONFIG = "ccpe/ocim_leave_o"
OCIM_VIDEO_COUNTS = {"o": 3600, "c": 600, "i": 1200, "m": 280}
SEEDS = (0, 1, 2)
FRAME_COUNT, VIDEOS_PER_SUBJECT = 30, 2
MANIFEST, CAPTION_FILE = "videos.csv", "captions.csv"
OVERRIDES = {
    "model.backbone.pretrained": None,
    "protocol.crop.detector.confidence": 0.2,  # for drawn faces
    "protocol.crop.no_face": "centre",
    "protocol.train_frames": dict(start=6, count=1),
    "protocol.test_frames": dict(start=6, count=2),
}
CPU_OVERRIDES = {
    "model.backbone.architecture": dict(
        vision_cfg=dict(image_size=96, width=192, layers=4), text_cfg=dict(width=128, layers=2)
    ),
    "train_cfg.stages.main.steps": 20,
    "train_cfg.val_interval": 10,
}


def write_video(path: Path, face: np.ndarray, rng: np.random.Generator) -> None:
    """Writes H.264 at 640x480, in which `face` moves over a background of noise."""
    background = rng.integers(140, 160, (480, 640, 3), np.uint8)
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 30, {"preset": "veryfast"}, width=640, height=480)
        for left in rng.integers(100, 300) + np.arange(FRAME_COUNT):
            frame = background.copy()
            frame[100 : 100 + len(face), left : left + len(face)] = face
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def write_dataset(fraction: float) -> None:
    """Writes that fraction of OCIM's videos, a manifest and a caption file."""
    rows = [
        (f"{domain}{index}.mp4", domain, index)
        for domain, count in OCIM_VIDEO_COUNTS.items()
        for index in range(max(8, round(fraction * count)))
    ]

    def write_row(row_index: int) -> None:
        rng = np.random.default_rng(row_index)
        face = (255 * draw_face(rng, rng, 240).clip(0, 1)).astype(np.uint8)
        write_video(Path(rows[row_index][0]), face, rng)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_row, range(len(rows))))
    lines = [
        f"{name},{('spoof', 'live')[index % 2]},{domain},{domain}{index // VIDEOS_PER_SUBJECT}\n"
        for name, domain, index in rows
    ]
    Path(MANIFEST).write_text("path,label,domain,subject\n" + "".join(lines))
    captions = (f"{name},{CAPTION} {index}\n" for name, _, index in rows)
    Path(CAPTION_FILE).write_text("path,caption\n" + "".join(captions))


def format_options(overrides: dict[str, Any]) -> list[str]:
    options = (f"{key}={value}" for key, value in overrides.items())
    return ["--data", MANIFEST, "--cfg-options", *options]


def measure_python_seconds(*arguments: object, stdout: int | None = subprocess.DEVNULL) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=stdout)
    return time.perf_counter() - start_time


def benchmark_cold_run(overrides: dict[str, Any]) -> None:
    options = format_options(overrides | {"protocol.target": "o"})
    script = BENCHMARK_DIRECTORY / "stages.py"
    measure_python_seconds(script, "train", CONFIG, *options, stdout=None)


def benchmark_sweep(overrides: dict[str, Any], job_count: int | None) -> None:
    overrides = overrides | {"captioner": dict(type="CaptionFile", path=CAPTION_FILE)}
    runs = [overrides | {"protocol.target": target} for target in OCIM_VIDEO_COUNTS]
    for run in runs:
        measure_python_seconds("-m", "fastk", "prepare", CONFIG, *format_options(run))
    seconds = measure_python_seconds(
        *("-m", "fastk", "benchmark", "--methods", CONFIG, "--seeds", *SEEDS),
        *("--grid", f"protocol.target={','.join(OCIM_VIDEO_COUNTS)}"),
        *(("--jobs", job_count) if job_count else ()),
        *format_options(overrides),
    )
    os.environ["TORCHINDUCTOR_CACHE_DIR"] += "_stock"
    script = BENCHMARK_DIRECTORY / "baselines.py"
    stock_seconds = sum(
        measure_python_seconds(script, CONFIG, MANIFEST, json.dumps(run | {"seed": seed}))
        for run in runs
        for seed in SEEDS
    )
    print(
        f"{len(runs)} targets x {len(SEEDS)} seeds: {seconds:.0f} s   "
        f"stock script {stock_seconds:.0f} s ({stock_seconds / seconds:.1f}x)"
    )


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=("cold", "sweep"))
    parser.add_argument("--fraction", type=float, default=1 if has_gpu else 0.005, help="of OCIM")
    parser.add_argument("--jobs", type=int, help="as for `fastk benchmark`")
    parser.add_argument("--overrides", type=json.loads, default={}, help="config keys, as JSON")
    arguments = parser.parse_args()
    overrides = OVERRIDES if has_gpu else OVERRIDES | CPU_OVERRIDES
    with TemporaryDirectory() as directory, chdir(directory):
        for name in ("FASTK_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = str(Path(directory, name.lower()))
        write_dataset(arguments.fraction)
        if "cold" in arguments.rows:
            captioner = {} if has_gpu else {"captioner.model": SMALL_MODEL}
            benchmark_cold_run(overrides | captioner | arguments.overrides)
        if "sweep" in arguments.rows:
            benchmark_sweep(overrides | arguments.overrides, arguments.jobs)


if __name__ == "__main__":
    main()

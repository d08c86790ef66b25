"""Times features through the command line, Python and HTTP, at a usual size and at ten times it.

python benchmarks/interfaces.py EXPORT CLIP [--only predict calibrate challenge train sensors]

CLIP is about 5 s of one face. The command line's time includes starting and loading the model;
Python's and HTTP's do not. Training uses synthetic data, and 10 steps.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import cv2
import httpx
import numpy as np
from challenge import create_challenge, post_frame
from clips import measure_seconds
from live import encode_jpeg, start_service, write_clip
from tabulate import tabulate

import fastk
from fastk.data.readers import Synthetic
from fastk.runtime.common.process import tune_process
from fastk.runtime.media.video import VideoReader

SCALES = (1, 10)
PHOTO_COUNT = 8
ROI = (0.1, 0.0, 0.8, 1.0)
TRAINING_CONFIGS = ("mmd/demo", "tent/demo", "early_fusion/demo")
Job = Callable[[], object] | None  # None if the interface lacks the feature


@dataclass(frozen=True)
class Case:
    name: str
    command: Sequence[object] | None
    python: Job
    http: Job = None


def run_command(arguments: Sequence[object]) -> None:
    command = [sys.executable, "-m", "fastk", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def write_photos(frames: Sequence[np.ndarray], directory: Path | None = None) -> list[Path]:
    (directory := directory or Path(uuid4().hex)).mkdir(parents=True)
    paths = [directory / f"{index}.jpg" for index in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        path.write_bytes(encode_jpeg(frame))
    return paths


def post_files(client: httpx.Client, requests: Sequence[Mapping[str, Path]], **fields: str) -> None:
    for paths in requests:
        files = {name: path.read_bytes() for name, path in paths.items()}
        client.post("/v1/predict", files=files, data=fields).raise_for_status()


def iterate_prediction_cases(model: str, frames: list[np.ndarray], scale: int) -> Iterator[Case]:
    predictor, photos = fastk.Predictor(model), frames[: PHOTO_COUNT * scale]
    zoom = 2 * scale**0.5  # 1.2 and 12 megapixels from 640x480
    inputs = {
        "photos": write_photos(photos),
        "photos with bars": write_photos([np.pad(x, [(80, 80), (0, 0), (0, 0)]) for x in photos]),
        "a large photo": write_photos([cv2.resize(frames[0], None, fx=zoom, fy=zoom)]),
        "a clip": [write_clip(Path("a.mp4"), [*islice(cycle(frames + frames[::-1]), 150 * scale)])],
    }
    with start_service(model) as (client, _):
        post = partial(post_files, client)
        for name, paths in inputs.items():
            requests = [{"file": path} for path in paths]
            python, http = partial(predictor, paths), partial(post, requests)
            yield Case(name, ["predict", model, *paths], python, http)
        paths, roi_text = inputs["photos"], ",".join(map(str, ROI))
        requests = [{"file": path} for path in paths]
        yield Case(
            "photos, with roi",
            ["predict", model, *paths, "--roi", roi_text],
            partial(fastk.Predictor(model, roi=ROI), paths),
            partial(post, requests, roi=roi_text),
        )
        boxes = [[*predictor(paths[0]).faces[0].box]]
        yield Case(
            "photos, with boxes",
            None,
            lambda: [predictor(path, boxes=boxes) for path in paths],
            partial(post, requests, boxes=str(boxes)),
        )


def iterate_calibration_cases(model: str, frames: list[np.ndarray], scale: int) -> Iterator[Case]:
    directory, count = Path(uuid4().hex), 5 * scale
    write_photos(frames[:count], directory / "live")
    write_photos([frame[:, ::-1] for frame in frames[:count]], directory / "spoof")
    command = ["calibrate", model, "--data", directory, "--bpcer", 0.5, "--out", uuid4().hex]
    run = fastk.load(model)
    yield Case("calibrate", command, partial(run.calibrate, directory, uuid4().hex, bpcer=0.5))


def iterate_challenge_cases(model: str, frames: list[np.ndarray], scale: int) -> Iterator[Case]:
    """Each challenge gets its first ten frames."""
    predictor, encoded_frames = fastk.Predictor(model), [*map(encode_jpeg, frames[:10])]

    def run_in_python() -> None:
        for challenge in (fastk.LivenessChallenge(predictor) for _ in range(scale)):
            for index, frame in enumerate(frames[:10]):
                challenge.update(frame, index / 10, "rgb")

    def run_over_http() -> None:
        for path in (create_challenge(client) for _ in range(scale)):
            for frame in encoded_frames:
                post_frame(client, path, frame)

    with start_service(model) as (client, _):
        yield Case("challenges", None, run_in_python, run_over_http)


def get_training_overrides(scale: int) -> dict[str, Any]:
    return {"protocol.datasets.synthetic.subjects": 3 * scale, "train_cfg.stages.main.steps": 10}


def iterate_training_cases(model: str, frames: list[np.ndarray], scale: int) -> Iterator[Case]:
    overrides = get_training_overrides(scale)
    options = [f"{key}={value}" for key, value in overrides.items()]
    for config in TRAINING_CONFIGS:
        run_command(["prepare", config, "--cfg-options", *options])
        command = ["train", config, "--work-dir", directory := uuid4().hex, "--cfg-options"]
        train = partial(fastk.train, config, overrides=overrides)
        yield Case(f"train {config}", [*command, *options], train)
    save = partial(fastk.load(directory).save, f"{uuid4().hex}.fastk")
    yield Case("save that run", ["save", directory, "--out", f"{directory}.fastk"], save)


def iterate_sensor_cases(model: str, frames: list[np.ndarray], scale: int) -> Iterator[Case]:
    if not Path(run := "sensor_run").exists():
        fastk.train("early_fusion/demo", work_dir=run, overrides=get_training_overrides(1))
    root, requests = Path(uuid4().hex), []
    for index, sample in enumerate(Synthetic(cue="depth").read()[: PHOTO_COUNT * scale]):
        sources = {"file": sample.path} | {plane.name: plane.path for plane in sample.planes}
        requests.append({})
        for name in ("file", "depth", "ir"):
            (root / name).mkdir(parents=True, exist_ok=True)
            requests[-1][name] = sources[name].copy(root / name / f"{index}{sources[name].suffix}")
    predictor = fastk.Predictor(run)
    with start_service(run) as (client, _):
        yield Case(
            "photos with depth and infrared, in torch",
            ["predict", run, root / "file", "--depth", root / "depth", "--ir", root / "ir"],
            lambda: [predictor(x["file"], depth=x["depth"], ir=x["ir"]) for x in requests],
            partial(post_files, client, requests),
        )


CASES = {
    "predict": iterate_prediction_cases,
    "calibrate": iterate_calibration_cases,
    "challenge": iterate_challenge_cases,
    "train": iterate_training_cases,
    "sensors": iterate_sensor_cases,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES])
    arguments = parser.parse_args()
    tune_process()
    model = str(arguments.export.absolute())
    frames = [frame.read_pixels() for frame in VideoReader(arguments.clip).iterate_frames()]
    rows: dict[str, list[Any]] = {}
    with TemporaryDirectory() as directory, chdir(directory):
        os.environ["FASTK_CACHE"] = str(Path(directory, "cache"))
        for scale in SCALES:
            for case in (
                case for key in arguments.only for case in CASES[key](model, frames, scale)
            ):
                command = case.command and partial(run_command, case.command)
                row = rows.setdefault(case.name, [case.name])
                row += [
                    job and measure_seconds(job, 1) for job in (command, case.python, case.http)
                ]
                print(tabulate([row], tablefmt="plain", floatfmt=".2f"), file=sys.stderr)
    headers = [f"{name}, {scale}x" for scale in SCALES for name in ("Command", "Python", "HTTP")]
    print(tabulate(rows.values(), ["Seconds", *headers], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()

"""Measures the latency per face and per frame of runs, exports and other detectors' ONNX files.

python benchmarks/deploy.py MODEL ... [--frame PHOTO] [--beside ONNX ...] [--agree FOLDER]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps
from tabulate import tabulate

from fastk import Predictor
from fastk.data.synthetic import draw_face
from fastk.export.agreement import Agreement
from fastk.runtime.onnx_sessions import open_session

ROUND_COUNT = 5  # the jobs are interleaved, so that background load affects them equally
SECONDS_PER_ROUND = 0.5
Job = Callable[[], object]


def measure_latencies(jobs: Mapping[object, Job]) -> dict[object, float]:
    """Returns each job's median duration in milliseconds."""
    times: dict[object, list[float]] = {name: [] for name in jobs}
    for _ in range(ROUND_COUNT):
        for name, job in jobs.items():
            job()
            deadline = time.perf_counter() + SECONDS_PER_ROUND
            while (start_time := time.perf_counter()) < deadline:
                job()
                times[name].append(time.perf_counter() - start_time)
    return {name: 1000 * statistics.median(durations) for name, durations in times.items()}


def load_frame(photo: Path | None) -> np.ndarray:
    """Returns a 640x480 RGB frame of `photo`, or else of a synthetic face."""
    if photo:
        with Image.open(photo) as image:
            return np.array(ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (640, 480)))
    frame = np.full((480, 640, 3), 150, np.uint8)
    rng = np.random.default_rng(4)
    frame[100:340, 200:440] = np.clip(draw_face(rng, rng, 240), 0, 1) * 255
    return frame


def create_onnx_job(files: Sequence[Path], frame: np.ndarray) -> Job:
    """Returns a job that runs each of `files` on `frame`, as BGR in 0..255.

    The input is an image, since PReLU's time depends on its input and is too low for noise.
    """
    calls = []
    for session in map(open_session, files):
        (image,) = session.get_inputs()
        pixels = cv2.dnn.blobFromImage(frame, size=image.shape[:1:-1], swapRB=True)
        calls.append(partial(session.run, None, {image.name: pixels}))
    return lambda: [call() for call in calls]


def print_agreement(predictors: Mapping[str, Predictor], directory: Path) -> None:
    """Compares each model's scores on the images in `directory` with the first model's."""
    scores = {
        name: np.array([result.score for result in predictor(directory) if result.faces])
        for name, predictor in predictors.items()
    }
    reference, *other_names = scores
    threshold = predictors[reference].threshold
    for name in other_names:
        agreement = Agreement.from_scores(scores[reference], scores[name], threshold)
        print(f"{name} against {reference}: {agreement}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument(
        "--frame", type=Path, help="a photo of one face; by default a synthetic one"
    )
    parser.add_argument("--beside", nargs="+", type=Path, default=[], metavar="ONNX")
    parser.add_argument("--agree", type=Path, metavar="FOLDER", help="compare scores, not times")
    arguments = parser.parse_args()
    predictors = {name: Predictor(name) for name in arguments.models}
    if arguments.agree:
        print_agreement(predictors, arguments.agree)
        return

    frame = load_frame(arguments.frame)
    jobs: dict[object, Job] = {}
    for name, predictor in predictors.items():
        crops = predictor.batch_scorer.reader.read_capture(frame).crops
        if len(crops) != 1:
            parser.error(f"The frame shows {len(crops)} faces, not one.")
        captions = ["a face"] if predictor.model.reads_captions else None
        jobs[name, "face"] = partial(predictor.model.create_scorer(), crops, captions)
        jobs[name, "frame"] = partial(predictor, frame, "rgb")
    names = [*predictors]
    if arguments.beside:
        names.append(" + ".join(file.name for file in arguments.beside))
        jobs[names[-1], "face"] = create_onnx_job(arguments.beside, frame)
    times = measure_latencies(jobs)
    rows = [(name, times[name, "face"], times.get((name, "frame"))) for name in names]
    headers = (f"On {cv2.getNumThreads()} threads", "One face, ms", "640x480 with detection, ms")
    print(tabulate(rows, headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()

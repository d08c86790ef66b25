"""Measures the latency of `watch` and the service's throughput, given an export and a live face.

python benchmarks/live.py {watch,service,soak} MODEL PHOTO
"""

import argparse
import io
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

import av
import httpx
import numpy as np
import psutil
from deploy import load_frame
from PIL import Image
from tabulate import tabulate

import fastk

FRAME_RATE = 30
SEGMENT_SECONDS = 3  # the clip alternates between segments without and with a face
CYCLE_COUNT = 5
MOTION_RADIUS = 30  # pixels
CLIENT_COUNT = 16
FILE_COUNT = 256
ROUND_COUNT = 5
REQUEST_COUNT = 10_000


def write_clip(path: Path, frames: list[np.ndarray]) -> Path:
    with av.open(str(path), "w") as file:
        height, width = frames[0].shape[:2]
        stream = file.add_stream("libx264", rate=FRAME_RATE, width=width, height=height)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())
    return path


def encode_jpeg(image: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=95)
    return file.getvalue()


def generate_moving_frames(frame: np.ndarray, count: int) -> list[np.ndarray]:
    """Shifts `frame` by a different offset each time, since a repeated frame is never live."""
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    offsets = np.round(MOTION_RADIUS * np.stack([np.sin(angles), np.cos(angles)], axis=1))
    return [np.roll(frame, offset.astype(int), axis=(0, 1)) for offset in offsets]


def benchmark_watch(model: str, frame: np.ndarray, directory: Path) -> None:
    face_frames = generate_moving_frames(frame, FRAME_RATE * SEGMENT_SECONDS)
    empty_frames = [np.full_like(frame, 120)] * len(face_frames)
    clip = write_clip(directory / "a.mp4", (empty_frames + face_frames) * CYCLE_COUNT)
    predictor = fastk.Predictor(model)
    has_face: list[bool] = []  # for each processed frame
    delays: defaultdict[str, list[float]] = defaultdict(list)
    start_time = time.monotonic()
    events = fastk.watch(predictor, clip, on_frame=lambda _, faces: has_face.append(any(faces)))
    for event in events:
        delay = (time.monotonic() - start_time) % SEGMENT_SECONDS
        delays[event.label or event.event].append(delay)
    elapsed = time.monotonic() - start_time
    face_seconds = SEGMENT_SECONDS * CYCLE_COUNT
    print(f"A clip of {2 * face_seconds} s took {elapsed:.2f} s.")
    print(f"With a face in view, {sum(has_face) / face_seconds:.0f} frames a second were scored.")
    delays.pop("ended", None)
    for label, seconds in delays.items():
        print(f"{label}, {len(seconds)} times: at most {max(seconds):.2f} s into the segment.")


@contextmanager
def start_service(model: str, *options: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "fastk", "serve", model, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        url = re.findall(r"http://\S+", process.stderr.readline())[0]
        Thread(target=process.stderr.read, daemon=True).start()  # or the request log fills the pipe
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def benchmark_service(model: str, frame: np.ndarray, directory: Path) -> None:
    files = [directory / f"{index}.jpg" for index in range(FILE_COUNT)]
    for index, file in enumerate(files):
        file.write_bytes(encode_jpeg(np.roll(frame, index // 4 - 32, axis=1)))
    predictor = fastk.Predictor(model)
    direct_rates, http_rates = [], []
    with start_service(model) as (client, _), ThreadPoolExecutor(CLIENT_COUNT) as pool:

        def request_score(file: Path) -> float:
            response = client.post("/v1/predict", files={"file": file.read_bytes()})
            return float(response.json()["score"])

        for _round in range(ROUND_COUNT):  # interleaved, so that background load affects both
            start_time = time.perf_counter()
            direct_scores = [prediction.score for prediction in predictor(files)]
            direct_rates.append(FILE_COUNT / (time.perf_counter() - start_time))
            start_time = time.perf_counter()
            http_scores = list(pool.map(request_score, files))
            http_rates.append(FILE_COUNT / (time.perf_counter() - start_time))
    direct_rate, http_rate = statistics.median(direct_rates), statistics.median(http_rates)
    print(f"Files a second: Predictor {direct_rate:.1f}, the service {http_rate:.1f}")
    print(f"The service reaches {http_rate / direct_rate:.0%}.")
    print(f"Scores differ by at most {np.abs(np.subtract(direct_scores, http_scores)).max():.1e}.")


def run_soak_test(model: str, frame: np.ndarray, directory: Path) -> None:
    photo = encode_jpeg(frame)
    clip = write_clip(directory / "a.mp4", generate_moving_frames(frame, 8)).read_bytes()
    valid_bodies = {"photo": photo, "no face": encode_jpeg(np.full_like(frame, 120)), "video": clip}
    invalid_bodies = {
        "truncated photo": photo[: len(photo) // 2],
        "truncated video": clip[: len(clip) // 2],
        "noise": np.random.default_rng(0).bytes(1_500_000),
        "too many bytes": photo + bytes(3_000_000),
        "too many pixels": encode_jpeg(np.zeros((3000, 3000, 3), np.uint8)),
    }
    probabilities = [0.6, 0.29, 0.01] + [0.1 / 6] * 6
    bodies = valid_bodies | invalid_bodies
    rng = np.random.default_rng(0)
    kinds = rng.choice([*bodies, "abandoned"], REQUEST_COUNT, p=probabilities).tolist()
    outcomes = Counter[tuple[str, object, object]]()
    rows = []
    limits = "--max-megabytes", "2", "--max-megapixels", "8"
    with (
        start_service(model, *limits) as (client, process),
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):

        def send_request(kind: str) -> tuple[str, object, object]:
            if kind != "abandoned":
                response = client.post("/v1/predict", files={"file": bodies[kind]})
                return kind, response.status_code, response.json()["label"]
            request = client.build_request("POST", "/v1/predict", files={"file": bodies["noise"]})
            head = "".join(f"{key}: {value}\r\n" for key, value in request.headers.items())
            with socket.create_connection((request.url.host, request.url.port)) as connection:
                connection.sendall(f"POST /v1/predict HTTP/1.1\r\n{head}\r\n".encode())
                connection.sendall(request.read()[:-9999])
            return kind, None, None

        for start in range(0, REQUEST_COUNT, 1000):
            outcomes.update(pool.map(send_request, kinds[start : start + 1000]))
            rows.append((start + 1000, process.memory_info().rss // 10**6, process.num_fds()))
    print(tabulate(rows, ("Requests", "Memory, MB", "Open files")), end="\n\n")
    counts = [(*key, count) for key, count in sorted(outcomes.items(), key=str)]
    print(tabulate(counts, ("Request", "Status", "Label", "Count")))


def main() -> None:
    tasks = {"watch": benchmark_watch, "service": benchmark_service, "soak": run_soak_test}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model")
    parser.add_argument("photo", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        tasks[arguments.task](arguments.model, load_frame(arguments.photo), Path(directory))


if __name__ == "__main__":
    main()

"""Measures concurrent challenges, and the service's memory over many of them.

python benchmarks/challenge.py {load,soak} MODEL CLIP [--side PIXELS]

CLIP shows one person who turns their head to both sides. It is played forwards and backwards so
that it follows the instructions.
"""

import argparse
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path
from typing import Any

import cv2
import httpx
import numpy as np
import psutil
from live import encode_jpeg, start_service
from tabulate import tabulate

from fastk.runtime.challenge.pose import Pose
from fastk.runtime.faces.detectors import FaceFinder
from fastk.runtime.media.opening import open_capture

CLIENT_COUNT, FRAME_RATE = 4, 10
CHALLENGES_PER_CLIENT = 5
SWEEP_YAW = 0.34  # the clip is used between this yaw to the left and to the right
REACTION_SECONDS = 0.5
SOAK_FRAME_COUNT = 3  # the first gives the service a reference image to hold
SOAK_REPORT_COUNT = 10
COMPLETED_INTERVAL = 50  # of the soak's challenges that are not abandoned, one in this many passes


@dataclass(frozen=True)
class Sweep:
    """The frames of one turn from side to side.

    Attributes:
        times: Of each frame in the clip, in seconds.
        target_times: For each instruction, the time of the frame that obeys it.
    """

    frames: list[bytes]
    times: np.ndarray
    target_times: dict[str, float]

    def get_frame(self, clip_time: float) -> bytes:
        return self.frames[abs(self.times - clip_time).argmin()]


def load_sweep(clip: Path, side: int) -> Sweep:
    media, finder = open_capture(clip), FaceFinder({"type": "YuNet"})
    frames, yaws = [], []
    for frame in media.iterate_frames():
        image = frame.read_pixels()
        scale = side / max(image.shape)
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        faces = finder(image)
        frames.append(encode_jpeg(image))
        yaws.append(Pose.from_landmarks(faces[0].landmarks).yaw if faces else np.nan)
    yaw = np.array(yaws)
    pairs = [*product(np.flatnonzero(yaw >= SWEEP_YAW), np.flatnonzero(yaw <= -SWEEP_YAW))]
    if not pairs:
        raise SystemExit(f"The head in {clip} does not reach a yaw of {SWEEP_YAW} on both sides.")
    left, right = min(pairs, key=lambda pair: abs(pair[0] - pair[1]))
    start, end = sorted((left, right))
    times = media.frame_durations.cumsum()
    frontal = start + np.nanargmin(abs(yaw[start:end]))
    indices = {"turn_left": left, "turn_right": right, "face_camera": frontal}
    return Sweep(frames, times, {name: times[index] for name, index in indices.items()})


def create_challenge(client: httpx.Client) -> str:
    return f"/v1/challenges/{client.post('/v1/challenges').raise_for_status().json()['id']}"


def post_frame(client: httpx.Client, path: str, frame: bytes) -> dict[str, Any]:
    """Returns the answer, or the result if a timeout has ended the challenge."""
    response = client.post(f"{path}/frames", content=frame, headers={"Content-Type": "image/jpeg"})
    if response.status_code == httpx.codes.GONE:
        response = client.get(path)
    return response.raise_for_status().json()


def follow_challenge(client: httpx.Client, sweep: Sweep) -> tuple[str, float, list[float]]:
    """Returns the outcome, the duration and each frame's latency, in seconds."""
    path, latencies = create_challenge(client), []
    instruction = "face_camera"
    clip_time = target_time = sweep.target_times[instruction]
    start_time = frame_time = reaction_time = time.monotonic()
    while True:
        answer = post_frame(client, path, sweep.get_frame(clip_time))
        latencies.append((now := time.monotonic()) - frame_time)
        if answer["label"]:
            return answer["reason"] or answer["label"], now - start_time, latencies
        if answer["instruction"] != instruction:
            instruction, reaction_time = answer["instruction"], now + REACTION_SECONDS
        time.sleep(max(0, start_time + len(latencies) / FRAME_RATE - now))
        previous_time, frame_time = frame_time, time.monotonic()
        if frame_time >= reaction_time:
            target_time = sweep.target_times.get(instruction, sweep.target_times["face_camera"])
        max_step = frame_time - previous_time
        clip_time += np.clip(target_time - clip_time, -max_step, max_step)


def get_cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def benchmark_load(model: str, sweep: Sweep) -> None:
    with start_service(model) as (client, process), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        post_frame(client, create_challenge(client), sweep.frames[0])  # loads the face detector
        start_cpu_seconds, indices = (
            get_cpu_seconds(process),
            range(CLIENT_COUNT * CHALLENGES_PER_CLIENT),
        )
        results = pool.map(lambda _: follow_challenge(client, sweep), indices)
        outcomes, durations, latency_lists = zip(*results, strict=True)
        cpu_seconds = get_cpu_seconds(process) - start_cpu_seconds
    latencies = 1000 * np.concatenate(latency_lists)
    frame_rate = (len(latencies) - len(durations)) / sum(durations)
    print(f"{CLIENT_COUNT} challenges at once: {dict(Counter(outcomes))}")
    print(f"Each ran at {frame_rate:.1f} frames a second; median {np.median(durations):.1f} s.")
    median, high = np.percentile(latencies, [50, 95])
    print(f"Latency: median {median:.0f} ms, 95th percentile {high:.0f} ms.")
    print(f"The service's CPU time: {1000 * cpu_seconds / len(latencies):.1f} ms for each frame.")


def run_soak_test(model: str, sweep: Sweep, challenge_count: int) -> None:
    frontal_frame = sweep.get_frame(sweep.target_times["face_camera"])
    jump_frame = sweep.get_frame(sweep.target_times["turn_left"])
    outcomes, rows, start_time = Counter[str](), [], time.monotonic()
    with start_service(model) as (client, process), ThreadPoolExecutor(CLIENT_COUNT) as pool:

        def run_challenge(index: int) -> str:
            """Odd ones are abandoned. Most others end early, since a whole one takes 11 s."""
            if index % (2 * COMPLETED_INTERVAL) == 0:
                return follow_challenge(client, sweep)[0]
            path = create_challenge(client)
            for _ in range(SOAK_FRAME_COUNT):
                answer = post_frame(client, path, frontal_frame)
            if index % 2:
                return "abandoned"
            opposite_frame = sweep.get_frame(sweep.target_times["turn_right"])
            for frame in cycle([jump_frame, jump_frame, opposite_frame, opposite_frame]):
                if answer["label"]:
                    break
                answer = post_frame(client, path, frame)
            return answer["reason"]

        for indices in np.array_split(range(challenge_count), SOAK_REPORT_COUNT):
            outcomes.update(pool.map(run_challenge, indices))
            megabytes, seconds = process.memory_info().rss // 10**6, time.monotonic() - start_time
            rows.append((outcomes.total(), round(seconds), megabytes, process.num_fds()))
    print(tabulate(rows, ("Challenges", "Seconds", "Memory, MB", "Open files")), end="\n\n")
    print(tabulate(outcomes.most_common(), ("Outcome", "Count")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("load", "soak"))
    parser.add_argument("model")
    parser.add_argument("clip", type=Path)
    parser.add_argument("--side", type=int, default=640, help="the frames' longer side")
    parser.add_argument("--count", type=int, default=2000, help="of the soak's challenges")
    arguments = parser.parse_args()
    sweep = load_sweep(arguments.clip, arguments.side)
    if arguments.task == "load":
        benchmark_load(arguments.model, sweep)
    else:
        run_soak_test(arguments.model, sweep, arguments.count)


if __name__ == "__main__":
    main()

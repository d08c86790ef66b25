"""Times a pretrained detector on clips and photos, in torch and as its export.

python benchmarks/clips.py CLIP ... [--model pretrained/default] [--export DIR] [--agree]

A photo is the middle frame of a clip, as a JPEG. `--agree` instead compares each clip's label with
the one that it gets when the whole network runs on every judged frame.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from tabulate import tabulate

from fastk import Predictor, load
from fastk.runtime.common.process import tune_process
from fastk.runtime.faces.inputs import Crop
from fastk.runtime.media.video import VideoReader
from fastk.runtime.prediction.scoring import BatchScorer

REPEAT_COUNT = 3


def measure_seconds(function: Callable[[], object], repeat_count: int = REPEAT_COUNT) -> float:
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def write_middle_frame(clip: Path, file: Path) -> Path:
    video = VideoReader(clip)
    ((_, image),) = video.read_frames([len(video) // 2])
    Image.fromarray(image).save(file, quality=95)
    return file


def print_agreement(predictor: Predictor, clips: list[Path]) -> None:
    exact_scorer = BatchScorer(predictor.model, exact=True)
    scores: dict[str, float] = {}

    def score_crops(crops: Sequence[Crop]) -> np.ndarray:
        if new_crops := {crop.content: crop for crop in crops if crop.content not in scores}:
            scores.update(
                zip(new_crops, exact_scorer.score_crops([*new_crops.values()]), strict=True)
            )
        return np.array([scores[crop.content] for crop in crops])

    labels, differences = Counter[tuple[str, str]](), [0.0]
    for clip in clips:
        expected, actual = (
            predictor.build_prediction(result)
            for scorer in (exact_scorer, predictor.batch_scorer)
            for result in scorer.score_captures([scorer.reader.read_capture(clip)], score_crops)
        )
        labels[expected.reason or expected.label, actual.reason or actual.label] += 1
        if expected.score is not None:
            differences.append(abs(actual.score - expected.score))
    print(
        tabulate(
            [(*pair, count) for pair, count in labels.items()], ("Exact", "Keyframes", "Clips")
        )
    )
    print(f"A clip's score differs by at most {max(differences):.2f}.")


def print_timings(models: dict[str, str], clips: list[Path], directory: Path) -> None:
    photos = [write_middle_frame(clip, directory / f"{i}.jpg") for i, clip in enumerate(clips)]
    rows = []
    for label, model in models.items():
        predictor = Predictor(model, device="cpu")
        exact_scorer = BatchScorer(predictor.model, exact=True)
        photo_times, ratios = [], []
        for photo, clip in zip(photos, clips, strict=True):
            photo_times.append(measure_seconds(partial(predictor, photo)))
            ratios.append(measure_seconds(partial(predictor, clip), 1) / photo_times[-1])
        exact_ratio = measure_seconds(partial(exact_scorer.score_source, clips[0]), 1)
        command = [sys.executable, "-m", "fastk", "predict", model, photos[0]]
        run_command = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        rows.append(
            {
                "Runs in": label,
                "Photo, s": statistics.median(photo_times),
                "Clip in photos: median": statistics.median(ratios),
                "mean": statistics.mean(ratios),
                "without keyframes": exact_ratio / photo_times[0],
                "predict, start to exit, s": measure_seconds(run_command),
            }
        )
    print(tabulate(rows, "keys", floatfmt=".3g"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="+", type=Path, metavar="CLIP")
    parser.add_argument("--model", default="pretrained/default")
    parser.add_argument("--export", help="the model's export; by default it is exported first")
    parser.add_argument("--agree", action="store_true")
    arguments = parser.parse_args()
    tune_process()
    with TemporaryDirectory() as directory:
        export = arguments.export or load(arguments.model).export(Path(directory, "export")).path
        if arguments.agree:
            print_agreement(Predictor(export), arguments.clips)
        else:
            models = {"export": str(export), "torch": arguments.model}
            print_timings(models, arguments.clips, Path(directory))


if __name__ == "__main__":
    main()

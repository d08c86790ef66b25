"""Divides the time of a command among its stages, by sampling the stacks of its threads.

python benchmarks/stages.py train CONFIG ...    # any fastk command and its options
"""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType

from fastk.cli import main as run_command

SAMPLE_INTERVAL_SECONDS = 0.02
OTHER_STAGE = "start-up and other"
# A stack belongs to the first stage with a function whose qualified name starts with one of these.
STAGE_FUNCTIONS = {
    "compiling": ("CatchErrorsWrapper.", "compile_fx", "CapturedBackward._capture"),
    "decoding": ("VideoReader.", "ImageReader."),
    "cropping": ("FileCropper.",),
    "captioning": ("PixelCaptioner.", "ImageTextCaptioner."),
    "evaluation": ("FASLoop._validate",),
    "saving": ("FASLoop._save_checkpoint", "FASRunner._save_run", "write_page"),
    "frozen features": ("FeatureCache.",),
    "steps": ("FASLoop._train_stage",),
}


def find_stage(frame: FrameType) -> str:
    names = [caller.f_code.co_qualname for caller, _ in walk_stack(frame)]
    for stage, prefixes in STAGE_FUNCTIONS.items():
        if any(name.startswith(prefixes) for name in names):
            return stage
    return OTHER_STAGE


def measure_stages(function: Callable[[], object]) -> dict[str, float]:
    """Returns the seconds of `function` by stage. Concurrent threads share each interval."""
    seconds: dict[str, float] = defaultdict(float)
    is_finished = threading.Event()

    def sample_stacks() -> None:
        previous_time = time.perf_counter()
        while not is_finished.wait(SAMPLE_INTERVAL_SECONDS):
            frames = sys._current_frames()
            main_stage = find_stage(frames.pop(threading.main_thread().ident or 0))
            # While it crops, the main thread only waits for the others.
            worker_stages = [*map(find_stage, frames.values())] if main_stage == "cropping" else []
            stages = [stage for stage in worker_stages if stage != OTHER_STAGE] or [main_stage]
            current_time = time.perf_counter()
            for stage in stages:
                seconds[stage] += (current_time - previous_time) / len(stages)
            previous_time = current_time

    sampler = threading.Thread(target=sample_stacks)
    sampler.start()
    try:
        function()
    finally:
        is_finished.set()
        sampler.join()
    return {stage: seconds[stage] for stage in (*STAGE_FUNCTIONS, OTHER_STAGE)}


def main() -> None:
    statuses = []
    seconds = measure_stages(lambda: statuses.append(run_command(sys.argv[1:])))
    total_seconds = sum(seconds.values())
    for stage, duration in (seconds | {"total": total_seconds}).items():
        print(f"{stage:<20}{duration:>8.1f} s{duration / total_seconds:>6.0%}")
    sys.exit(statuses[0])


if __name__ == "__main__":
    main()

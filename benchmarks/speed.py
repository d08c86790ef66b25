"""Times training, evaluation and the commands against their baselines, with random weights.

python benchmarks/speed.py              # the GPU benchmarks if there is a GPU, otherwise the CPU's
python benchmarks/speed.py steps --methods ccpe vitaf
"""

import argparse
import gc
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch
from uuid import uuid4

import cv2
import numpy as np
import torch
from baselines import ScriptBaseline
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from fastk.common.device import choose_device, enable_mixed_precision, get_device_name
from fastk.config.loading import list_shipped_configs, load_config
from fastk.data.synthetic import draw_face
from fastk.engine.experiment import Experiment
from fastk.engine.runner import FASRunner
from fastk.models.clip import load_clip
from fastk.profiling.complexity import disable_token_skipping
from fastk.profiling.latency import CAPTION, measure_seconds_per_call
from fastk.runtime.onnx_sessions import open_session
from fastk.structures import Batch, Features

TOOLS_DIRECTORY = Path(__file__).absolute().parents[1] / "tools"
METHODS = [name.split("/")[0] for name in list_shipped_configs() if name.endswith("/ocim_leave_o")]
LEAVE_O_COUNTS = {"train": 1720, "dev": 720, "test": 7200}  # the frames of that protocol
SMALL_COUNTS = {"train": 48, "dev": 12, "test": 24}
HAS_GPU = torch.cuda.is_available()


def write_dataset(counts: Mapping[str, int]) -> dict[str, str]:
    """Writes `counts[split]` synthetic faces and a manifest. Returns the reader's config."""
    directory = Path(f"faces_{sum(counts.values())}").absolute()
    if not directory.exists():
        directory.mkdir()
        rows = [
            (f"{split}_{index}.png", split, index)
            for split, count in counts.items()
            for index in range(count)
        ]
        faces = [draw_face(*np.random.default_rng(i).spawn(2), 224) for i in range(16)]

        def write_image(row: int) -> None:
            noise = np.random.default_rng(row).normal(0, 4, faces[0].shape)
            pixels = (255 * faces[row % len(faces)] + noise).clip(0, 255).astype(np.uint8)
            cv2.imwrite(str(directory / rows[row][0]), pixels)

        with ThreadPoolExecutor() as pool:
            list(pool.map(write_image, range(len(rows))))
        lines = ["path,label,domain,split,video,caption"]
        for name, split, index in rows:
            label = "live" if index % 2 else "spoof"
            domain = "d" if split == "test" else "abc"[index // 2 % 3]
            lines.append(f"{name},{label},{domain},{split},{name},{CAPTION} {index}")
        (directory / "faces.csv").write_text("\n".join(lines))
    return {"type": "manifest", "root": str(directory / "faces.csv")}


def get_overrides(name: str, dataset: Mapping[str, str]) -> dict[str, Any]:
    config = load_config(name)
    overrides = {"model.backbone.pretrained": None, "protocol.crop.detector.type": "WholeImage"}
    if config.captioner:
        overrides["captioner"] = dict(type="CaptionFile", path=dataset["root"])
    return overrides | {"protocol.shots": config.protocol.shots}


def load_benchmark_config(name: str, counts: Mapping[str, int], **train_cfg: Any) -> Config:
    dataset = write_dataset(counts)
    changes = {f"train_cfg.{key.replace('__', '.')}": value for key, value in train_cfg.items()}
    return load_config(name, get_overrides(name, dataset) | changes, dataset=dataset)


class TimingHook(Hook):
    """Times the last stage's steps after a warm-up, or an evaluation after the first."""

    def __init__(self, runner: Runner, step_count: int | None) -> None:
        warm_up_steps = 10 if HAS_GPU else 1
        start = sum(stage.steps for stage in runner.experiment.stages[:-1]) + warm_up_steps
        self.timed_steps = (start, start + step_count) if step_count else ()
        self.times: list[float] = []

    def record_time(self) -> None:
        if HAS_GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        if len(self.times) == (2 if self.timed_steps else 4):
            raise StopIteration

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: None = None) -> None:
        if batch_idx in self.timed_steps:
            self.record_time()

    def before_val(self, runner: Runner) -> None:
        if not self.timed_steps:
            self.record_time()

    after_val = before_val


def measure_runner_seconds(config: Config, step_count: int | None = None) -> float:
    """Returns the mean time of `step_count` steps, including data loading; or of an evaluation."""
    config.work_dir = uuid4().hex
    runner = FASRunner.from_cfg(config)
    runner.logger.handlers.pop(0)  # it still logs to its file
    timer = TimingHook(runner, step_count)
    runner.register_hook(timer)
    with suppress(StopIteration):
        runner.train()
    if "cannot be" in (log := runner.folder.log.read_text()):
        print(log, file=sys.stderr)
    return (timer.times[-1] - timer.times[-2]) / (step_count or 1)


def format_row(label: str, value: float, unit: str, **baselines: float) -> str:
    gc.collect()
    comparisons = []
    for name, baseline in baselines.items():
        speedup = baseline / value if unit in ("ms", "s") else value / baseline
        comparisons.append(f"{name} {baseline:,.1f} ({speedup:.1f}x)")
    return f"{label:<44}{value:>10,.1f} {unit:<9}{'   '.join(comparisons)}"


def benchmark_steps(arguments: argparse.Namespace) -> Iterator[str]:
    for method in arguments.methods:
        config = load_benchmark_config(f"{method}/ocim_leave_o", SMALL_COUNTS, val_interval=10**6)
        config.train_cfg.step = {}  # the baselines implement only GradientStep
        *earlier, last = config.train_cfg.stages.values()
        for stage in (*earlier, last):
            stage.update(epochs=None, steps=4000 if stage is last else 10, step={})
        baselines = {
            name: 1e3 * ScriptBaseline(config, name == "stock").measure_step_seconds()
            for name in arguments.baselines
        }
        yield format_row(
            f"{method} step", 1e3 * measure_runner_seconds(config, 200), "ms", **baselines
        )


def benchmark_streaming(arguments: argparse.Namespace) -> Iterator[str]:
    config = load_benchmark_config("ccpe/ocim_leave_o", LEAVE_O_COUNTS, val_interval=10**6)
    resident_ms = 1e3 * measure_runner_seconds(config, 200)
    with patch("fastk.common.device.get_memory_budget", lambda _: 0):
        streamed_ms = 1e3 * measure_runner_seconds(config, 200)
    yield format_row("ccpe step, streamed", streamed_ms, "ms", resident=resident_ms)


def benchmark_evaluation(arguments: argparse.Namespace) -> Iterator[str]:
    config = load_benchmark_config("ccpe/ocim_leave_o", LEAVE_O_COUNTS, val_interval=5)
    baselines = {
        name: ScriptBaseline(config, name == "stock").measure_images_per_second()
        for name in arguments.baselines
    }
    rate = (LEAVE_O_COUNTS["dev"] + LEAVE_O_COUNTS["test"]) / measure_runner_seconds(config)
    yield format_row("ccpe evaluation", rate, "images/s", **baselines)


def time_tool(name: str, *arguments: object, **variables: str) -> float:
    start_time = time.perf_counter()
    command = [sys.executable, TOOLS_DIRECTORY / f"{name}.py", *map(str, arguments)]
    subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def benchmark_whole_run(arguments: argparse.Namespace) -> Iterator[str]:
    """Times a new process with crops and captions cached, and an empty compiler cache."""
    name = "ccpe/ocim_leave_o"
    dataset = write_dataset(LEAVE_O_COUNTS)
    options = [f"{key}={value}" for key, value in get_overrides(name, dataset).items()]
    command = [name, "--data", dataset["root"], "--cfg-options", *options]
    time_tool("caption", *command)
    caches = {
        f"{kind}_CACHE_DIR": str(Path(kind).absolute()) for kind in ("TORCHINDUCTOR", "TRITON")
    }
    yield format_row("ccpe, a whole leave-O run", time_tool("train", *command, **caches), "s")


def benchmark_frozen(arguments: argparse.Namespace) -> Iterator[str]:
    last_two = ["backbone.blocks.1?", "backbone.pool", "head"]
    rows = {
        "clip_v, frozen": ("clip_v", ["head"]),
        "coop, frozen": ("coop", ["prompts"]),
        "cocoop, frozen (a prompt per image)": ("cocoop", ["prompts"]),
        "ccpe, frozen (a prompt per image)": ("ccpe", ["prompts", "head", "losses"]),
        "clip_v, last two blocks learning": ("clip_v", last_two),
    }
    for label, (method, trainable) in rows.items():
        config = load_benchmark_config(
            f"{method}/ocim_leave_o", SMALL_COUNTS, stages__main__trainable=trainable
        )
        config.augment.fixed_views = 1
        plain = 1e3 * ScriptBaseline(config).measure_step_seconds()
        yield format_row(label, 1e3 * measure_runner_seconds(config, 8), "ms", plain=plain)


def benchmark_cocoop_text(arguments: argparse.Namespace) -> Iterator[str]:
    model = Experiment(
        load_benchmark_config("cocoop/frozen", SMALL_COUNTS).to_dict(), pretrained=False
    ).model
    images = torch.randn(1, 32, model.backbone.width)

    def measure_milliseconds(size: int) -> float:
        def run_passes() -> None:
            prompts = (
                model.prompts["classes"](Features(x), Batch(x)) for x in images.split(size, 1)
            )
            torch.cat([model.text_encoder(prompt) for prompt in prompts]).sum().backward()

        return 1e3 * measure_seconds_per_call(run_passes, images.device)

    batched = measure_milliseconds(32)
    disable_token_skipping(model)
    yield format_row("cocoop's text side, 32 images", batched, "ms", loop=measure_milliseconds(1))


def benchmark_features(arguments: argparse.Namespace) -> Iterator[str]:
    """Compares the execution modes of a frozen ViT-B/16 with open_clip in eager fp32."""
    model = Experiment(
        load_benchmark_config("clip_v/ocim_leave_o", SMALL_COUNTS).to_dict(), pretrained=False
    ).model
    backbone = model.eval().backbone.requires_grad_(False)
    images = torch.rand(8, 3, 224, 224)
    plain = load_clip("ViT-B-16-quickgelu", None)[0].visual.eval().requires_grad_(False)
    torch.onnx.export(backbone, (images,), "vit.onnx", input_names=["x"], verbose=False)
    session = open_session(Path("vit.onnx"))

    def run_backbone(bf16: str) -> None:
        with patch.dict(os.environ, FASTK_CPU_BF16=bf16), enable_mixed_precision(images.device):
            backbone(images)

    variants = {
        "eager": lambda: plain(images),
        "as fastk runs it": lambda: run_backbone("0"),
        "in ONNX Runtime": lambda: session.run(None, {"x": images.numpy()}),
    }
    if torch.cpu._is_avx512_bf16_supported():
        variants["with FASTK_CPU_BF16=1"] = lambda: run_backbone("1")
    rounds = [
        [measure_seconds_per_call(variant, images.device) for variant in variants.values()]
        for _ in range(3)
    ]
    rates = dict(zip(variants, len(images) / np.median(rounds, axis=0), strict=True))
    eager = rates.pop("eager")
    for label, rate in rates.items():
        yield format_row(f"a frozen ViT, {label}", rate, "images/s", eager=eager)


def benchmark_busy(arguments: argparse.Namespace) -> Iterator[str]:
    """Times concurrent CCPE demos with a warm cache, against OpenMP's default spin count."""
    name = "ccpe/demo"
    dataset = write_dataset(SMALL_COUNTS)
    options = [f"{key}={value}" for key, value in get_overrides(name, dataset).items()]
    command = [name, "--data", dataset["root"], "--cfg-options", *options, "protocol.target=d"]

    def time_concurrent_runs(count: int, **variables: str) -> float:
        with ThreadPoolExecutor(count) as pool:
            return max(pool.map(lambda _: time_tool("train", *command, **variables), range(count)))

    time_concurrent_runs(1)
    for count in (1, 2):
        spinning = time_concurrent_runs(count, GOMP_SPINCOUNT="300000")
        yield format_row(
            f"ccpe's demo, {count} at once", time_concurrent_runs(count), "s", spinning=spinning
        )


def benchmark_commands(arguments: argparse.Namespace) -> Iterator[str]:
    for count in (1000, 10**6):
        scores = np.random.default_rng(0).normal(size=count) + np.arange(count) % 2
        labels = ("spoof", "live")
        lines = (f"{row}.png,{labels[row % 2]},{score:.6f}\n" for row, score in enumerate(scores))
        Path("scores.csv").write_text("path,label,score\n" + "".join(lines))
        yield format_row(f"score, {count:,} rows", 1e3 * time_tool("score", "scores.csv"), "ms")
    yield format_row(
        "scan", 1e3 * time_tool("scan", "manifest", write_dataset(SMALL_COUNTS)["root"]), "ms"
    )
    yield format_row("train --help", 1e3 * time_tool("train", "--help"), "ms")
    yield format_row("analyze, one small model", 1e3 * time_tool("analyze", "ssdg/demo"), "ms")
    yield format_row(
        f"analyze, {len(METHODS)} methods", 1e3 * time_tool("analyze", "--flops"), "ms"
    )


Benchmark = Callable[[argparse.Namespace], Iterator[str]]
GPU_BENCHMARKS: dict[str, Benchmark] = {
    "steps": benchmark_steps,
    "streaming": benchmark_streaming,
    "evaluation": benchmark_evaluation,
    "whole_run": benchmark_whole_run,
}
CPU_BENCHMARKS: dict[str, Benchmark] = {
    "frozen": benchmark_frozen,
    "cocoop_text": benchmark_cocoop_text,
    "features": benchmark_features,
    "busy": benchmark_busy,
    "commands": benchmark_commands,
}


def main() -> None:
    benchmarks = GPU_BENCHMARKS | CPU_BENCHMARKS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=", ".join(benchmarks))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--baselines", nargs="*", default=["plain", "stock"])
    arguments = parser.parse_args()
    logging.getLogger("open_clip").setLevel(logging.CRITICAL)
    print(f"{get_device_name(choose_device(None))}, torch {torch.__version__}")
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["FASTK_CACHE"] = str(Path(directory, "cache"))
        default_benchmarks = GPU_BENCHMARKS if HAS_GPU else CPU_BENCHMARKS
        for name in arguments.rows or default_benchmarks:
            for line in benchmarks[name](arguments):
                print(line, flush=True)
        os.chdir(TOOLS_DIRECTORY)


if __name__ == "__main__":
    main()

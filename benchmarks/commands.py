"""Times each command, from start to exit, on a small and on a large dataset of synthetic faces.

    python benchmarks/commands.py [--pictures 64 6400] [--only NAME ...] [--keep DIR]

The model is a ridge head on a frozen ResNet-18 at 112 pixels, so that each command's overhead
dominates the time. Each size starts with an empty cache, which later commands share.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

from tabulate import tabulate

from fastk.data.readers import Synthetic
from fastk.reporting.figures import KINDS

CONFIG = """
_base_ = "fastk::recommended/default.py"
model = dict(
    _delete_=True,
    backbone=dict(
        type="PooledBlocks",
        source=dict(type="TimmModel", name="resnet18.tv_in1k", pretrained=True, input_size=112),
        blocks=[2],
    ),
    head=dict(type="StandardisedHead"),
    losses=dict(classification=dict(type="SquaredErrorLoss")),
)
protocol = dict(target="tablet", crop=dict(detector=dict(confidence=0.2)))  # synthetic faces
"""
UNSUPPORTED_FIGURE_KINDS = {"attention", "augment", "failures", "shots"}
COMMANDS = {
    "list": "list",
    "scan": "scan folder data",
    "audit": "audit data",
    "prepare": "prepare quick.py --data data",
    "train": "train quick.py --data data --work-dir run",
    "train, cached": "train quick.py --data data --work-dir again --seed 1",
    "benchmark": "benchmark --methods quick.py --data data --seeds 0 1",
    "test": "test run --data data",
    "score": "score run/scores/validation.csv",
    "report": "report run again --out report",
    "report, with a score file": "report run External=again/scores/target.csv --out external",
    "test --protocol": "test run --protocol own_leave_domain --data data "
    "--cfg-options protocol.target=tablet protocol.crop.detector.confidence=0.2",
    "adapt": "adapt run --data camera --work-dir adapted",
    "export": "export run --out detector",
    "export --int8": "export run --out int8 --int8",
    "test, an export": "test detector --data data",
    "predict": "predict run data",
    "predict, an export": "predict detector data",
    "stress": "stress detector --data camera",
    "cache": "cache",
    **{
        f"visualize {kind}": f"visualize {kind} run"
        for kind in KINDS
        if kind not in UNSUPPORTED_FIGURE_KINDS
    },
}


def write_workspace(directory: Path, image_count: int) -> None:
    """Writes the config, `data`, and `camera`: as many target images as `adapt` accepts."""
    os.environ["FASTK_CACHE"] = str(directory / "cache")
    if not (directory / "data").exists():
        samples = Synthetic(subjects=image_count // 16).read()
        root = samples[0].path.parents[3]
        target_samples = [sample for sample in samples if sample.domain == "tablet"]
        for sample in target_samples[:480]:
            destination = directory / "camera" / sample.path.relative_to(root)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(sample.path, destination)
        root.rename(directory / "data")
    (directory / "quick.py").write_text(CONFIG)


def measure_command(command: str, directory: Path) -> list[float]:
    """Returns the duration in seconds, and the peak memory of the largest process in GB."""
    log = directory / "log.txt"
    start_time = time.perf_counter()
    with log.open("wb") as file:
        arguments = [sys.executable, "-m", "fastk", *shlex.split(command)]
        process = subprocess.Popen(arguments, cwd=directory, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"fastk {command} failed:\n{log.read_text()}")
    return [time.perf_counter() - start_time, usage.ru_maxrss / 1e6]


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pictures", nargs="+", type=int, default=[64, 6400])
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=[*COMMANDS], metavar="NAME")
    parser.add_argument("--keep", type=Path, help="a working directory to keep and reuse")
    arguments = parser.parse_args()
    rows = {name: [name] for name in arguments.only}
    headers = ["Command"]
    with TemporaryDirectory() as temporary_directory:
        for image_count in arguments.pictures:
            directory = Path(arguments.keep or temporary_directory, str(image_count)).absolute()
            write_workspace(directory, image_count)
            headers += [f"{image_count:,} images: s", "GB"]
            for name, row in rows.items():
                row += measure_command(COMMANDS[name], directory)
                print(tabulate([row], tablefmt="plain", floatfmt=".1f"), file=sys.stderr)
    print(tabulate(rows.values(), headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()

"""Times `fastk report` over 200 runs, and optionally a hand-written baseline script.

    python benchmarks/report.py [--samples N] [--baseline]

The runs are generated: 10 methods x 4 targets x 5 seeds, with normal scores. The baseline reads
every score file with the csv module, bootstraps HTER over subjects 200 times, and draws the ROC
curves and one histogram a cell with scikit-learn and matplotlib. It does less than the report does.
"""

import csv
import io
import json
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.fake_runs import make_samples, write_run

TARGETS = {"m": "msu", "c": "casia", "i": "replay", "o": "oulu"}


def make_runs(directory: Path, sample_count: int) -> None:
    for method, (letter, name), seed in product(range(10), TARGETS.items(), range(5)):
        write_run(
            directory / f"{name}/{method}/{seed}",
            protocol=f"ocim_leave_{letter}",
            options={"name": f"method {method}", "model.prompts.learnable.depth": method + 1},
            seed=seed,
            gap=2.5 + method / 5,
            target=make_samples(sample_count // 40, 40, name),
            steps=40,
        )


def run_baseline(directory: Path) -> None:
    rng = np.random.default_rng(0)
    for target in TARGETS.values():
        roc = Figure().add_subplot()
        for run, file in product(directory.glob(f"{target}/*/*"), ("target", "target_oracle")):
            threshold = json.loads((run / "results.json").read_text())["threshold"]
            rows = list(csv.DictReader((run / f"scores/{file}.csv").read_text().splitlines()))
            scores = np.array([float(row["score"]) for row in rows])
            live = np.array([row["label"] == "live" for row in rows])
            names, subjects = np.unique([row["subject"] for row in rows], return_inverse=True)
            is_error = (scores >= threshold) != live
            probabilities = np.full(len(names), 1 / len(names))
            weights = rng.multinomial(len(names), probabilities, 200)[:, subjects]
            rates = [
                weights[:, mask] @ is_error[mask] / weights[:, mask].sum(axis=1)
                for mask in (live, ~live)
            ]
            np.percentile(np.mean(rates, axis=0), [2.5, 97.5])
            if file == "target":
                roc.plot(*roc_curve(live, scores)[:2])
            if (file, run.name) == ("target", "0"):
                figure = Figure()
                figure.add_subplot().hist([scores[live], scores[~live]], 50)
                figure.savefig(io.StringIO(), format="svg")
        roc.figure.savefig(io.StringIO(), format="svg")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3600, help="of each target (OULU-NPU's)")
    parser.add_argument("--baseline", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        make_runs(directory, arguments.samples)
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "fastk", "report", name], check=True, capture_output=True
        )
        seconds = time.perf_counter() - start_time
        size = (directory / "report.html").stat().st_size
        print(f"fastk report: {seconds:.1f} s, {size / 1e6:.1f} MB")
        if arguments.baseline:
            start_time = time.perf_counter()
            run_baseline(directory)
            print(f"baseline, without its imports: {time.perf_counter() - start_time:.1f} s")


if __name__ == "__main__":
    main()

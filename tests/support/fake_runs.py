"""Run directories with given scores. The engine selects and writes them, without training."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from fastk.config.loading import load_config
from fastk.config.overrides import apply_overrides
from fastk.config.resolving import resolve_config
from fastk.engine.selection import Selection
from fastk.evaluation.evaluators import Evaluation
from fastk.evaluation.score_files import write_scores
from fastk.runs.directory import RunDirectory
from fastk.runtime.common.hashing import hash_values
from fastk.structures import Sample


@cache
def make_samples(subject_count=20, clip_count=8, domain="lab"):
    """Returns `clip_count` samples for each subject. A quarter are live."""
    return [
        Sample(
            Path(f"/data/{domain}/{subject}/{clip}.mp4"),
            clip % 4 == 0,
            ("", "print", "replay", "replay")[clip % 4],
            domain,
            f"{domain}_{subject}",
            extra=(("light", "dim" if subject % 2 else "bright"),),
        )
        for subject in range(subject_count)
        for clip in range(clip_count)
    ]


@cache
def _load_config_json(name, protocol):
    return json.dumps(resolve_config(load_config(name, protocol=protocol)))


def write_run(
    path,
    config="ccpe/ocim_leave_o",
    protocol=None,
    options=None,
    *,
    seed=0,
    gap=3.0,
    target=None,
    scores=None,
    captions=None,
    steps=2,
    **results,
):
    """Writes a run. The classes' scores are normal and `gap` apart; `scores` sets the target's."""
    config = json.loads(_load_config_json(config, protocol))
    apply_overrides(config, {"seed": seed, **(options or {})})
    name = "".join(config["protocol"]["target"] or "test")
    splits = {
        "validation": make_samples(domain="source"),
        "target": target or make_samples(domain=name),
    }
    selection = Selection(splits, Evaluation())
    rng = np.random.default_rng([seed, int(hash_values(config["name"], name)[:8], 16)])
    for step in range(1, steps + 1):
        values = {
            split: rng.normal([gap * (sample.live - 0.5) for sample in samples]).astype(np.float32)
            for split, samples in splits.items()
        }
        if scores is not None:
            values["target"] = scores
        selection.record_evaluation(100 * step, values, dict)
    run = RunDirectory(path)
    for file, (samples, values) in selection.collect_score_files().items():
        file_captions = None if file == "validation" else captions
        write_scores(run.scores / f"{file}.csv", samples, values, file_captions)
    data = {
        split: dict(
            files=len(samples),
            fingerprint=hash_values(len(samples), samples[0].path),
            captions=None,
        )
        for split, samples in {"train": make_samples(), **splits}.items()
    }
    run.write_json(run.config, config)
    run.write_json(run.data, data)
    # Format 1, so that reading derives `note_kinds` and `validation_method` from the text.
    defaults = dict(format=1, validation_kind="the dev split of it", notes=[], seed=seed, data=data)
    defaults |= dict(device="cpu", precision="fp32", versions={"fastk": "0"})
    defaults["training"] = [
        {"step": 50 * index, "loss": 1 / index} for index in range(1, 2 * steps + 1)
    ]
    run.write_json(run.results, defaults | selection.collect_results(name) | results)
    return run.path

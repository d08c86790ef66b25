"""Writes an export directory atomically, after verifying its scores against the run's."""

import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from math import ceil
from os.path import expanduser, isabs
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastk.config.overrides import apply_overrides
from fastk.errors import UserError
from fastk.export.agreement import (
    FLOAT_TOLERANCE,
    MAX_DRIFT,
    MIN_SAME_DECISIONS,
    Agreement,
    CropSet,
    create_synthetic_crops,
    load_quantization_crops,
)
from fastk.runs.directory import RunDirectory
from fastk.runs.loading import open_run
from fastk.runtime import VERSION
from fastk.runtime.common.files import compute_checksums, create_directory_atomically
from fastk.runtime.common.json_files import FORMAT
from fastk.runtime.common.progress import suppress_warnings
from fastk.runtime.export import (
    GRAPH_FILE,
    SETTINGS_FILE,
    TEXTURE_GRAPH_FILE,
    VALIDATION_FILE,
    OnnxScorer,
)
from fastk.runtime.export_settings import list_required_keys
from fastk.runtime.faces.detectors import find_yunet_file
from fastk.runtime.faces.inputs import MEASUREMENT_RULES, BoxCrop, Inputs
from fastk.runtime.model_files import YUNET
from fastk.runtime.thresholds import OperatingPoint
from fastk.runtime.validation_scores import format_anonymized_scores, read_scored_samples

if TYPE_CHECKING:
    from fastk.runs.saved_run import SavedRun

INT8_FRACTIONS = (1, 0.75, 0.5, 0.25)  # of the layers, counted from the last; tried in this order
MIN_AUC = 0.75  # at or above this, only a very small sample fails the test against chance
MAX_GRAPH_BYTES = 2**31  # protobuf's limit


def _open_graph(run: SavedRun, file: Path) -> OnnxScorer:
    def tokenize(captions: Sequence[str], length: int) -> np.ndarray:
        return run.model.text_encoder.tokenizer(captions, length).numpy()

    return OnnxScorer(file, tokenize=tokenize)


def _score_with_graph(run: SavedRun, file: Path, crop_set: CropSet) -> np.ndarray:
    return _open_graph(run, file)(crop_set.crops, crop_set.captions)


def _verify_float_graph(run: SavedRun, scorer: Callable[..., np.ndarray], file: Path) -> Agreement:
    crop_set = create_synthetic_crops(run)  # a full batch and a batch of one
    run_scores = scorer(crop_set.crops, crop_set.captions)
    agreement = Agreement.from_scores(
        run_scores, _score_with_graph(run, file, crop_set), run.threshold
    )
    if not agreement.is_exact:
        raise UserError(
            f"The export disagrees with the run by {agreement.largest_difference:.2g}, over "
            f"{FLOAT_TOLERANCE:g}, so it was not written. A component may draw random numbers or "
            "branch on its input in eval mode."
        )
    return agreement


def _quantize_graph(
    run: SavedRun, file: Path, calibration_set: CropSet, check_set: CropSet
) -> tuple[Agreement, dict[str, int]]:
    """Replaces `file` with the most quantised graph that agrees with `run` on `check_set`.

    Returns the agreement, and the layer counts as export.json stores them.
    """
    from fastk.export.quantization import Quantizer

    # Above 1.5 GB, torch writes the float weights to a separate file.
    external_data = list(file.parent.glob(f"{file.name}?*"))
    byte_count = sum(path.stat().st_size for path in (file, *external_data))
    if byte_count >= MAX_GRAPH_BYTES:
        raise UserError(
            f"--int8 supports models of up to 2 GB, and this one has {byte_count / 2**30:.1f} GB. "
            "Export without --int8."
        )
    # Batches are small, since calibration keeps every layer's input in memory.
    batches = list(
        _open_graph(run, file).iterate_feeds(calibration_set.crops, calibration_set.captions, 2)
    )
    quantizer = Quantizer(file, batches)
    layers = quantizer.layers
    if not layers:
        raise UserError("This model has no layer that is faster in int8. Export without --int8.")
    run_scores = run.create_scorer()(check_set.crops, check_set.captions)
    candidate_file = file.with_suffix(".int8")
    for layer_count in dict.fromkeys(ceil(fraction * len(layers)) for fraction in INT8_FRACTIONS):
        quantizer.write_graph(layers[-layer_count:], candidate_file)
        scores = _score_with_graph(run, candidate_file, check_set)
        agreement = Agreement.from_scores(run_scores, scores, run.threshold)
        if agreement.is_close:
            candidate_file.replace(file)
            for path in external_data:
                path.unlink()
            return agreement, {"int8": layer_count, "of": len(layers)}
    raise UserError(
        f"The int8 export disagrees with the run, so it was not written: {agreement}, with only "
        f"{layer_count} of {len(layers)} layers in int8. At least {MIN_SAME_DECISIONS:.0%} must be "
        f"unchanged, with a drift of at most {MAX_DRIFT:.0%}. Export without --int8."
    )


def _describe_branches(branch_inputs: Inputs) -> dict[str, dict[str, list[Any]]]:
    """Returns export.json's `boxes` (scale, size, antialiasing) and `measurements` (rule, size)."""
    rule_names = {rule: name for name, rule in MEASUREMENT_RULES.items()}
    boxes: dict[str, list[Any]] = {}
    measurements: dict[str, list[Any]] = {}
    for name, spec in branch_inputs.items():
        if isinstance(spec.rule, BoxCrop):
            boxes[name] = [spec.rule.scale, spec.size, spec.rule.antialias]
        elif spec.rule in rule_names:
            measurements[name] = [rule_names[spec.rule], spec.size]
        else:
            raise UserError(f"The branch {name!r} has a crop rule that no export has: {spec.rule}.")
    return {"boxes": boxes, "measurements": measurements}


def _find_local_paths(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields the dotted key and the base name of each absolute path in the config `node`."""
    if isinstance(node, dict | list):
        children = node.items() if isinstance(node, dict) else enumerate(node)
        for name, child in children:
            yield from _find_local_paths(child, f"{key}.{name}".lstrip("."))
    elif isinstance(node, str) and isabs(expanduser(node)):
        yield key, Path(node).name


def _build_portable_config(run: SavedRun) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the config without local paths and, by key, the files that a user must supply."""
    config = {key: run.config[key] for key in ("protocol", "evaluators")}
    config["limits"] = run.config.get("limits")
    for key in ("captioner", "caption_view"):
        config[key] = run.config.get(key) if run.reads_captions else None
    if run.reads_captions and (tokenizer := run.model.text_encoder.tokenizer).name:
        config["tokenizer"] = asdict(tokenizer)  # without this key, an export uses CLIP's
    config |= {"device": None, "data_root": "data"}
    datasets = config["protocol"]["datasets"]
    has_root = any(dataset.get("root") for dataset in datasets.values())
    if has_root or any(_find_local_paths(datasets)):
        config["protocol"] = config["protocol"] | {"datasets": {}, "fold_values": []}
    files_to_supply = dict(_find_local_paths(config))
    apply_overrides(config, files_to_supply)
    return config, files_to_supply


def export_run(
    model: str | Path,
    out: str | Path,
    int8: bool = False,
    dataset: Mapping[str, Any] | None = None,
    point: OperatingPoint | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Exports a run, and returns the content of export.json.

    Args:
        model: A run directory, or the name of a pretrained config.
        out: A new or empty directory.
        int8: Whether to quantise the graph.
        dataset: The reader config of the data that calibrates and checks `int8`. The default is
            the run's source data.
        point: Sets the threshold. The default is the run's.
        overrides: Dotted config keys to change.
    """
    if dataset and not int8:
        raise UserError("--data calibrates --int8. A float export needs no data.")
    with create_directory_atomically(out, "--out") as directory:
        # On a CPU, because a GPU's bf16 error exceeds FLOAT_TOLERANCE.
        run = open_run(model, {**(overrides or {}), "device": "cpu"})
        if run.failure and run.results["validation"]["auc"] < MIN_AUC:
            raise UserError(f"{model} was not exported. On its validation data: {run.failure}")
        if run.failure:
            warnings.warn(
                f"{model} has too little validation data to rule out chance.", stacklevel=2
            )
        validation_file = run.validation_scores
        (point or OperatingPoint()).apply_to(run)
        detector = run.config["protocol"]["crop"]["detector"]
        if detector["type"] == "YuNet":
            shutil.copyfile(find_yunet_file(detector.pop("file", None)), directory / YUNET)
        crop_sets = load_quantization_crops(run, dataset) if int8 else None

        from fastk.export.packing import pack_rounded_weights
        from fastk.export.tracing import write_graph

        with suppress_warnings():
            write_graph(run, directory / GRAPH_FILE)
            if not int8:
                pack_rounded_weights(directory / GRAPH_FILE)
            agreement = _verify_float_graph(run, run.create_scorer(), directory / GRAPH_FILE)
            if score_textures := run.create_texture_scorer():
                texture_file = directory / TEXTURE_GRAPH_FILE
                _verify_float_graph(run, lambda crops, _: score_textures(crops), texture_file)
            layer_counts = None
            if crop_sets:
                agreement, layer_counts = _quantize_graph(run, directory / GRAPH_FILE, *crop_sets)
        if validation_file:
            score_text = format_anonymized_scores(read_scored_samples(validation_file))
            (directory / VALIDATION_FILE).write_text(score_text, encoding="utf-8")
        config, files_to_supply = _build_portable_config(run)
        settings = {
            "format": FORMAT,
            "fastk": VERSION,
            "threshold": run.threshold,
            "selection": run.selection,
            "threshold_notes": run.threshold_notes,
            "size": run.size,
            **_describe_branches(run.branch_inputs),
            **({"modalities": run.modalities} if len(run.modalities) > 1 else {}),
            "layers": layer_counts,
            "agreement": asdict(agreement),
            "config": config,
            "required_keys": list_required_keys(config),
            "supply": files_to_supply,
            "sha256": compute_checksums(directory, directory.iterdir()),
            "results": {"data": run.results["data"], "calibration": run.calibration},
            "trained_on": sorted(run.trained_on),
        }
        RunDirectory.write_json(directory / SETTINGS_FILE, settings)
    return settings

"""Loads a finished run, without seeding random generators or joining a process group."""

import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fastk.common.device import choose_device
from fastk.common.randomness import fork_rng
from fastk.config.overrides import apply_overrides
from fastk.config.resolving import remove_pretrained_weights
from fastk.evaluation.reliability import describe_chance_failure
from fastk.evaluation.run_results import build_results, restore_notes
from fastk.evaluation.score_files import write_scores
from fastk.models.fas_model import FASModel
from fastk.models.initialization import IS_RESTORING_WEIGHTS
from fastk.models.texture_term import create_texture_term
from fastk.runs.directory import WEIGHT_REFERENCES_FILE, RunDirectory
from fastk.runs.saved_model import SavedModel
from fastk.runs.scorers import TextureScorer, TorchScorer
from fastk.runs.weights import load_weights, save_weights, save_weights_with_references
from fastk.runtime.calibration.record import Calibration, read_calibration
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.common.forking import register_thread_pool_owner
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.faces.inputs import CAPTIONER_INPUT, MAIN_INPUT, Crop
from fastk.runtime.validation_scores import (
    format_anonymized_scores,
    read_scored_samples,
)
from fastk.structures import Note

UNCALIBRATED_METRICS_NOTE = "The metrics that this run stores are from before its calibration."
# Format 1 records no checksums, which name the score files of a later run.
FORMAT_1_SCORE_FILES = (
    "validation.csv",
    "source_validation.csv",
    "target.csv",
    "target_oracle.csv",
)


class SavedRun(SavedModel):
    """A run's model, on the best available device. Parameters that never trained stay frozen.

    Args:
        path: The directory of a finished run with a single model.
        overrides: Config values by dotted key.
    """

    def __init__(
        self, path: str | Path | RunDirectory, overrides: Mapping[str, Any] | None = None
    ) -> None:
        self._directory = directory = path if isinstance(path, RunDirectory) else RunDirectory(path)
        self.location, self.name = directory.location, directory.name
        results = directory.load_model_results()
        self.results = dict(results)
        self.trained_on = directory.read_trained_on()
        config = directory.read_config() | {"device": None, "limits": results.get("limits")}
        config["trust_labels"] = None  # it applied only to the training data
        apply_overrides(config, overrides or {})
        default_selection = "source_selected" if "one_class" in results else "unvalidated"
        selection = (results["validation"] or {}).get("selection", default_selection)
        self.calibration = read_calibration(results, results["threshold"], directory.results)
        if self.calibration:
            selection = self.calibration["selection"]
        self._initialize_model(config, selection)

    def _initialize_model(self, config: dict[str, Any], selection: str) -> None:
        self.config = config
        self.selection = selection
        self.threshold = self.results["threshold"]
        validation = self.results["validation"]
        self.failure = describe_chance_failure(validation) if validation else None
        self.device = choose_device(config["device"])
        self.size = self.model.backbone.input_size
        self.branch_inputs = self.model.branch_inputs
        self.modalities = self.model.modalities
        config["protocol"]["crop"] |= self.model.backbone.crop
        self.reads_captions = "captions" in self.model.reads
        register_thread_pool_owner(self)

    def find_score_file(self, name: str) -> Path | None:
        """Returns the verified file `name` in scores/, or None if it does not exist."""
        file = self._directory.scores / name
        return self._directory.verify_file(file) if file.is_file() else None

    @property
    def validation_scores(self) -> Path | None:
        if self.calibration:
            return self._directory.verify_file(self._directory.calibration_scores)
        if not self.results["validation"]:
            return None
        return self._directory.verify_file(self._directory.validation_scores)

    def list_score_files(self) -> list[Path]:
        """Returns the verified files in scores/."""
        names = [
            Path(name).name for name in self.results.get("sha256", ()) if name.startswith("scores/")
        ]
        return [*filter(None, map(self.find_score_file, {*names, *FORMAT_1_SCORE_FILES}))]

    def _write_config(self, directory: RunDirectory) -> None:
        model_config = self.config["model"]
        if self.model.has_correction:  # otherwise the config is kept, and with it `model_id`
            model_config = model_config | {"correction": True}
        directory.write_json(directory.config, self.config | {"model": model_config})

    def write_model(self, directory: RunDirectory) -> None:
        """Writes the config, with any overrides, and the weights."""
        self._write_config(directory)
        save_weights(self.model, directory)

    def write_portable_copy(self, directory: RunDirectory, self_contained: bool) -> list[str]:
        """Writes the content of a run file, and returns notes on its weights."""
        notes = []
        if self_contained:
            self.write_model(directory)
        else:
            self._write_config(directory)
            notes = save_weights_with_references(self.model, self.config["model"], directory)
        directory.scores.mkdir()
        for file in self.list_score_files():
            text = format_anonymized_scores(read_scored_samples(file))
            (directory.scores / file.name).write_text(text, encoding="utf-8")
        limits = self.config.get("limits")
        results = build_results(self.results["kind"], self.results, limits=limits)
        directory.write_checksummed_results(results, self.trained_on)
        return notes

    def copy_score_files(self, directory: RunDirectory) -> None:
        for file in self.list_score_files():
            directory.scores.mkdir(exist_ok=True)
            shutil.copyfile(file, directory.scores / file.name)

    def write_calibrated_copy(self, directory: Path, calibration: Calibration) -> None:
        """Fills `directory` with this run, at the calibrated threshold."""
        record, samples = calibration.record, calibration.samples
        destination = RunDirectory(directory)
        self.write_model(destination)
        self.copy_score_files(destination)
        scores = np.array([score for _, score in samples])
        write_scores(destination.calibration_scores, [sample for sample, _ in samples], scores)
        new_notes = [Note.from_text("calibration", text) for text in calibration.notes]
        if self.results["validation"] or self.results["targets"]:
            new_notes.append(Note.from_text("calibration", UNCALIBRATED_METRICS_NOTE))
        old_notes = [note for note in restore_notes(self.results) if note.kind != "calibration"]
        results = build_results(
            self.results["kind"],
            self.results,
            threshold=record["threshold"],
            limits=self.config.get("limits"),
            notes=[*old_notes, *new_notes],
        )
        destination.write_checksummed_results(
            {**results, "calibration": record}, calibration.trained_on
        )

    def _build_model(self) -> FASModel:
        options = remove_pretrained_weights(self.config["model"])
        with IS_RESTORING_WEIGHTS.set(True):
            model = construct_from_options(FASModel, options)
        load_weights(model, self._directory)
        return model

    @cached_property
    def model(self) -> FASModel:
        with fork_rng(0):
            model = self._build_model()
        stages = filter(None, self.config["train_cfg"]["stages"].values())
        model.set_trainable([pattern for stage in stages for pattern in stage.get("trainable", ())])
        # A lambda, because a deep copy of a bound method would copy this run too.
        model.captioner = lambda images: self._caption_images(images)
        return model.to(self.device).eval()

    def _caption_images(self, images: Tensor) -> list[str] | None:
        """Captions `images`, [N, 3, H, W] in [0, 1]."""
        pixels = (images.detach() * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu()
        crops = [
            Crop.from_arrays({MAIN_INPUT: image, CAPTIONER_INPUT: image}, Path("image"))
            for image in pixels.numpy()
        ]
        return self.caption_crops(crops)

    def hash_network(self) -> str:
        checksums = self.results.get("sha256", {})
        suffixes = ".safetensors", WEIGHT_REFERENCES_FILE
        weights = [checksums[name] for name in sorted(checksums) if name.endswith(suffixes)]
        if not weights:  # format 1 records no checksums
            tensors = self.model.state_dict().values()
            weights = [hash_values(tensor.float().cpu().numpy()) for tensor in tensors]
        return hash_values(weights, remove_pretrained_weights(self.config["model"]))

    def create_scorer(self, cache: bool = False) -> TorchScorer:
        return TorchScorer(self.model, cache)

    def create_texture_scorer(self) -> TextureScorer | None:
        term = create_texture_term(self.model)
        return TextureScorer(term, self.device) if term else None

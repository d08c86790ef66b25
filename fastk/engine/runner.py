"""An MMEngine Runner that uses fastk's training loop and run directory."""

import logging
import multiprocessing
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import uuid4

import cv2
import mmengine
import numpy as np
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from fastk import __version__
from fastk.common.device import uses_bf16
from fastk.config.loading import apply_defaults, list_unread_keys
from fastk.config.resolving import resolve_config
from fastk.data.dataset import get_source_digests, get_unlabeled_digests
from fastk.data.limit_relaxation import relax_limits
from fastk.engine.baseline import Baseline, measure_baseline
from fastk.engine.checkpoint import Checkpoint
from fastk.engine.cross_validation import cross_validate
from fastk.engine.distributed import ranks
from fastk.engine.experiment import Experiment
from fastk.engine.hooks import build_hooks
from fastk.engine.loop import FASLoop, create_loaders, score_splits
from fastk.engine.selection import Selection
from fastk.errors import UserError
from fastk.evaluation.evaluators import Metrics
from fastk.evaluation.run_results import (
    ResultFields,
    RunResults,
    build_results,
    get_overall_metrics,
)
from fastk.evaluation.score_files import write_scores
from fastk.models.fas_model import FASModel
from fastk.runs.directory import RunDirectory
from fastk.runs.weights import save_shared_weights, save_weights
from fastk.runtime.common.construction import normalize_json
from fastk.runtime.faces.quality import Limits
from fastk.structures import Note

LIBRARIES = ("torch", "open_clip_torch", "transformers", "numpy", "av")


class AlreadyFinishedError(UserError):
    def __init__(self, directory: RunDirectory) -> None:
        super().__init__(f"{directory.path} is finished, so there is nothing to resume.")
        self.directory = directory


def resolve_run_directory(config: dict[str, Any]) -> RunDirectory | None:
    """Joins the process group, and returns rank 0's `RunDirectory.from_config` on every rank."""
    ranks.init_process_group()
    rank_zero_config = ranks.run_on_rank_zero(lambda: config)
    if rank_zero_config | {"device": None} != config | {"device": None}:
        raise UserError(
            f"These {ranks.get_world_size()} processes train one model together, but their "
            "configs differ. Start separate runs as separate jobs."
        )
    return ranks.run_on_rank_zero(lambda: RunDirectory.from_config(config))


def _get_current_env_cfg() -> dict[str, Any]:
    """Returns an `env_cfg` that preserves the process's settings.

    MMEngine's defaults set the start method to "fork" and disable OpenCV's threads, globally.
    """
    start_method = multiprocessing.get_start_method(allow_none=True)
    return {"mp_cfg": {"mp_start_method": start_method, "opencv_num_threads": cv2.getNumThreads()}}


@RUNNERS.register_module()
class FASRunner(Runner):
    """`FASRunner.from_cfg(config).train()` prepares the data, trains, and writes the run.

    `config` comes from `load_config`, or from MMEngine's `Config.fromfile`.

    Attributes:
        model: The `FASModel`.
        folder: The run directory, with `folder.path` and `folder.read_results()`.
    """

    def __init__(self, cfg: Config) -> None:
        cfg = apply_defaults(cfg if isinstance(cfg, Config) else Config(cfg))
        config = resolve_config(cfg)
        directory = resolve_run_directory(config)
        if directory and directory.results.exists():
            raise AlreadyFinishedError(directory)
        self.experiment = experiment = Experiment(config)
        self._config_hooks = build_hooks(cfg.custom_hooks)
        # In order of cost, so that a missing dataset is reported before any download.
        self.validation = experiment.partition.validation
        self.data = experiment.prepare_partition()
        self.data_record = {name: split.build_record() for name, split in self.data.items()}
        for domain in experiment.partition.target_domains:
            record = self.data["target"].select_domain(domain).build_record()
            self.data_record["target"].setdefault("domains", {})[domain] = record
        self.notes = experiment.collect_notes(self.data)
        self.folder = directory or ranks.run_on_rank_zero(
            lambda: RunDirectory.create_numbered(config["name"])
        )
        self.checkpoint = Checkpoint(self.folder.checkpoint, experiment.device)

        super().__init__(
            model=experiment.model,
            work_dir=str(self.folder.path),
            custom_hooks=self._config_hooks,
            visualizer={"save_dir": str(self.folder.path), **cfg.visualizer},
            env_cfg=_get_current_env_cfg(),
            randomness={"seed": config["seed"]},
            # MMEngine caches loggers by name, and its timestamp has a resolution of one second.
            experiment_name=f"{Path(config['name']).name}_{uuid4().hex[:6]}",
        )
        self.cfg = cfg
        self.logger.setLevel(logging.INFO)
        with suppress(OSError):
            Path(self.log_dir).rmdir()  # unused: the log is written to the run directory
        self.selection = self._create_selection()
        # `train_loop` has no setter, and MMEngine's LoggerHook reads this attribute directly.
        self._train_loop = FASLoop(self, self.data, self.selection)

    @classmethod
    def from_cfg(cls, cfg: Config) -> FASRunner:
        return cls(cfg)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """Logs to stderr and train.log, on rank 0. WARNING hides MMEngine's start-up messages."""
        logger = MMLogger.get_instance(self.experiment_name)
        if ranks.get_rank():
            logger.handlers = [logging.NullHandler()]
        else:
            logger.handlers = [
                logging.StreamHandler(sys.stderr),
                logging.FileHandler(self.folder.log, encoding="utf-8"),
            ]
        for handler in logger.handlers:
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.setLevel(logging.WARNING)
        return logger

    def wrap_model(self, model_wrapper_cfg: object, model: FASModel) -> FASModel:
        return model.to(self.experiment.device)

    def register_default_hooks(self, hooks: object = None) -> None:
        """Registers none: they synchronise with the device at every step, and use pickle."""

    def dump_config(self) -> None:
        """Does nothing: the run directory stores the config as JSON."""

    def _log_env(self, env_cfg: object) -> None:
        """Does nothing: MMEngine's version runs compilers, and has no option to disable it."""

    def _create_selection(self) -> Selection:
        experiment = self.experiment
        return Selection(
            {name: split.samples for name, split in self.data.items() if name != "unlabeled"},
            experiment.evaluation,
            self.cfg.min_threshold,
            experiment.partition.target_domains,
            experiment.one_class_bpcer,
            [*experiment.test_modalities],
        )

    def _evaluate_model(self) -> ResultFields:
        """Evaluates the current weights as if they were the only checkpoint."""
        selection = self._create_selection()
        if self.selection.out_of_fold is not None:
            selection.set_out_of_fold_scores(self.selection.out_of_fold)
        cache = self.experiment.create_feature_cache()
        values = score_splits(self.data, create_loaders(self.data, cache, self.experiment))
        step = (self.selection.state["chosen"] or {}).get("step", 0)
        selection.record_evaluation(step, values, dict)
        return selection.collect_results("target")

    def val(self) -> Metrics:
        """Returns the model's metrics on the validation data, which sets the threshold."""
        if not (metrics := self._evaluate_model()["validation"]):
            raise UserError(
                "There is no validation data with attacks, or cross-validation has not run yet."
            )
        return metrics

    def test(self) -> Metrics:
        """Returns the target's metrics: `source_selected`, or with no validation data `oracle`.

        For several targets, returns their mean.
        """
        if "target" not in self.data:
            raise UserError("There is no target. Set protocol.target, or add a test split.")
        return next(iter(get_overall_metrics(self._evaluate_model()).values()))

    def run_loop(self, loop: FASLoop, state: dict[str, Any] | None, fold: int | None) -> FASModel:
        """Runs `loop` with new instances of the config's hooks, and returns the model.

        Args:
            loop: The training loop.
            state: A loaded checkpoint, which is resumed only if it belongs to `fold`.
            fold: The index of a cross-validation fold, or None for the final training.
        """
        if self.checkpoint.context.get("fold") is not None:  # an earlier fold has used them
            self.hooks[:] = [hook for hook in self.hooks if hook not in self._config_hooks]
            self._config_hooks = build_hooks(self.cfg.custom_hooks)
            self.register_custom_hooks(self._config_hooks)
        self._train_loop = loop
        self.checkpoint.context["fold"] = fold
        # MMEngine's EMAHook reads `_resume`, which has no setter.
        self._resume = state is not None and state.get("fold") == fold
        return loop.run(state if self._resume else None)

    def train(self) -> FASModel:
        """Trains, writes the run to `self.folder`, and returns the selected model."""
        ranks.run_on_rank_zero(lambda: self.folder.acquire_lock(self.experiment.config))
        try:
            return self._train_and_save()
        finally:
            if not ranks.get_rank():
                self.folder.release_lock()

    def _train_and_save(self) -> FASModel:
        log = self.logger.info
        loop = self.train_loop  # cross-validation replaces the attribute
        log(f"Run {self.folder.path} on {self.experiment.device}, seed {self.seed}")
        for split, record in self.data_record.items():
            log(f"{split.capitalize()}: {record['files']} files, {record['crops']} crops")
        for note in (f"Validation: {self.validation}", *self.notes):
            log(note)
        if unused_keys := list_unread_keys(self.cfg):
            log(f"fastk reads none of these names in the config: {', '.join(unused_keys)}")
        ranks.run_on_rank_zero(
            lambda: self.folder.record_start(self.experiment.config, self.data_record)
        )
        try:
            self._start_visualizer()
            baseline = measure_baseline(self.experiment, self.data)
            state = self.checkpoint.load()
            if self.validation.kind == "cross_validation":
                scores, description = cross_validate(self, state)
                self.selection.set_out_of_fold_scores(scores)
                self.validation = Note.from_text("cross_validation", description)
            model = self.run_loop(loop, state, None)
            results = self._collect_results(baseline)
            with self.checkpoint.report_write_errors(self.folder.path):
                ranks.run_on_rank_zero(lambda: self._save_run(model, results))
            self.call_hook("after_run")
        except Exception:
            if not ranks.get_rank():
                self.folder.discard_start()
            raise
        finally:
            self.visualizer.close()
            for handler in self.logger.handlers:
                handler.close()
        return model

    def _start_visualizer(self) -> None:
        """Initialises the lazy visualisation backends, so that they fail before training."""
        try:
            plain_config = normalize_json(self.experiment.config)
            self.visualizer.add_config(Config(plain_config, format_python_code=False))
        except ImportError as error:
            raise UserError(f"A visualisation backend cannot start: {error}") from None

    def _measure_effects(self, baseline: Baseline | None) -> tuple[Limits, list[str]]:
        """Returns the model's limits, and notes on how training changed the detector."""
        chosen = self.selection.state["chosen"]
        validation = None
        notes = [*baseline.notes] if baseline else []
        if scores := chosen["scores"].get("validation"):
            split = "validation" if "validation" in self.data else "train"
            validation = self.data[split], np.array(scores) >= chosen["threshold"]
            if baseline and not self.experiment.one_class_bpcer:
                notes.append(baseline.describe_change(split, *validation))
        if self.experiment.one_class_bpcer:  # lowering a limit needs attacks that are below it
            return self.cfg.limits and {**self.cfg.limits}, notes
        limits, limit_notes = relax_limits(self.cfg.limits, self.data["train"], validation)
        return limits, notes + limit_notes

    def _collect_results(self, baseline: Baseline | None) -> RunResults:
        device = self.experiment.device
        limits, effect_notes = self._measure_effects(baseline)
        for note in effect_notes:
            self.logger.info(note)
        versions = {"fastk": __version__, "mmengine": mmengine.__version__}
        versions |= {name: version(name) for name in LIBRARIES}
        fields: ResultFields = {
            "validation_kind": self.validation,
            "validation_method": self.validation.kind,
            "notes": [*self.notes, *effect_notes],
            "limits": limits,
            "seed": self.seed,
            "data": self.data_record,
            "device": device.type,
            "processes": ranks.get_world_size(),
            "precision": "bf16" if uses_bf16(device) else "fp32",
            "versions": versions,
            **self.selection.collect_results(self.experiment.partition.target_name),
            "training": self.selection.state.get("training", []),
        }
        return build_results("trained", **fields)

    def _save_run(self, model: FASModel, results: RunResults) -> None:
        if store := self.cfg.share_weights:
            trained_keys = self.train_loop.mutable_tensor_names
            save_shared_weights(model, self.folder, trained_keys, Path(store).expanduser())
        else:
            save_weights(model, self.folder)
        for name, (samples, values) in self.selection.collect_score_files().items():
            # Out-of-fold validation scores are of the training samples.
            split = self.data.get(name.partition("_")[0], self.data["train"])
            captions = dict(zip(split.sample_indices.tolist(), split.captions or (), strict=False))
            write_scores(self.folder.scores / f"{name}.csv", samples, values, captions)
        trained_on = get_source_digests(self.data) | get_unlabeled_digests(self.data)
        self.folder.write_results(results, trained_on | self.experiment.inherited_digests)
        self.folder.checkpoint.unlink(missing_ok=True)

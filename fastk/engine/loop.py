"""The training loop: stages, steps, validation and checkpoints."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop
from torch import Tensor

from fastk.batching.feature_cache import FeatureCache
from fastk.batching.loader import BatchLoader
from fastk.data.dataset import PreparedSet
from fastk.engine.distributed import ranks
from fastk.engine.experiment import Experiment
from fastk.engine.hooks import StateAdapter
from fastk.engine.interrupts import InterruptHandler
from fastk.engine.schedule import Stage, get_trainable_parameters
from fastk.engine.selection import Selection
from fastk.engine.steps import Trainer
from fastk.engine.steps.compilation import restore_blocks
from fastk.engine.steps.training_data import TrainingData
from fastk.engine.test_time.scoring import AdaptingScorer
from fastk.errors import UserError
from fastk.models.fas_model import FASModel

MAX_LOG_INTERVAL_SECONDS = 30  # overrides log_interval when steps are slow
Loaders = Mapping[str, BatchLoader | AdaptingScorer]  # by split, or by "SPLIT_SUBSET"


def create_loaders(
    data: Mapping[str, PreparedSet], cache: FeatureCache, experiment: Experiment | None = None
) -> Loaders:
    """Returns a loader for each of the "validation" and "target" splits that `data` has.

    With `experiment`, the target's loader applies that experiment's test-time adaptation, and
    each of its `test_modalities` adds loaders, such as "target_rgb+depth".
    """
    subsets = experiment.test_modalities if experiment else {}
    loaders: dict[str, BatchLoader | AdaptingScorer] = {}
    for split in filter(data.__contains__, ("validation", "target")):
        variants = {split: data[split]}
        for name, modalities in subsets.items():
            variants[f"{split}_{name}"] = data[split].select_modalities(modalities)
        for key, prepared in variants.items():
            if split == "target" and experiment and (adapter := experiment.test_time_adapter):
                domains = experiment.partition.target_domains
                loaders[key] = AdaptingScorer(adapter, cache.model, prepared, domains)
            else:
                loaders[key] = BatchLoader(prepared.crops, prepared.captions, cache)
    return loaders


def score_splits(data: Mapping[str, PreparedSet], loaders: Loaders) -> dict[str, np.ndarray]:
    """Returns scores of shape (samples,) for each key of `loaders`. Every rank must call it."""
    sample_scores = {}
    for key, loader in loaders.items():
        split = key.partition("_")[0]
        ranks.broadcast_statistics(loader.model)
        crop_scores = loader.compute_scores(ranks.get_rank(), ranks.get_world_size())
        ranks.all_reduce([crop_scores])
        if not crop_scores.isfinite().all():
            raise UserError(f"A {split} score is not finite. Lower train_cfg.optimizer.lr.")
        sample_scores[key] = data[split].pool_scores(crop_scores.cpu().numpy())
    return sample_scores


@LOOPS.register_module()
class FASLoop(BaseLoop):
    """Trains the runner's model on `data`, whether for the run or for a cross-validation fold.

    Hooks observe a single epoch. They receive the validation metrics, never the target's.
    `prefix` is prepended to the name of each logged scalar.
    """

    epoch = 0
    max_epochs = 1

    def __init__(
        self, runner: Any, data: Mapping[str, PreparedSet], selection: Selection, prefix: str = ""
    ) -> None:
        super().__init__(runner, dataloader=None)
        self.model: FASModel = runner.model
        self.data = data
        self.selection = selection
        self.prefix = prefix
        self.experiment = runner.experiment
        self.checkpoint = runner.checkpoint
        train = data["train"]
        stages = self.experiment.stages
        domain_count = len({train.samples[owner].domain for owner in train.sample_indices})
        step_counts = [stage.count_steps(len(train.crops), domain_count) for stage in stages]
        self._stage_boundaries = [0, *accumulate(step_counts)]
        self.iter = 0
        self.max_iters = sum(step_counts)
        self.stop_training = False  # a hook may set it
        self._interrupts = InterruptHandler()
        self._resumed_stage_state: dict[str, Any] = {}
        self._stateful: dict[str, Any] = {}  # the optimizer, scheduler and step that last ran
        self._unchecked_losses: list[Tensor] = []  # one per step since the last _check_losses
        # Training changes no other tensor, so checkpoints omit the others.
        self.mutable_tensor_names = {
            *get_trainable_parameters(stages, self.model),
            *dict(self.model.named_buffers()),
        }

    def run(self, state: dict[str, Any] | None = None) -> FASModel:
        """Trains, from a checkpoint's `state` if given, and ends with the chosen weights."""
        ranks.broadcast(parameter.data for parameter in self.model.parameters())
        self.runner.call_hook("before_run")
        self._hooks = {
            f"{index} {type(hook).__name__}": StateAdapter(hook)
            for index, hook in enumerate(self.runner.hooks)
        }
        if state:
            self._load_checkpoint(state)
        self.checkpoint.step = self.iter
        progress = {"epoch": 0, "iter": self.iter, "max_iters": self.max_iters}
        self.runner.message_hub.update_info_dict(progress)
        self.runner.call_hook("before_train")
        self.runner.call_hook("before_train_epoch")
        with self._interrupts.save_on_interrupt(self._save_checkpoint):
            stage_steps = (range(start, stop) for start, stop in pairwise(self._stage_boundaries))
            for stage, steps in zip(self.experiment.stages, stage_steps, strict=True):
                if self.iter <= steps.stop and not self.stop_training:
                    self._run_stage(stage, steps)
        restore_blocks(self.model)
        self.runner.call_hook("after_train_epoch")
        self.model.load_state_dict(self.selection.state["chosen"]["weights"], strict=False)
        self.runner.call_hook("after_train")
        self.model.zero_grad()
        return self.model.eval()

    def _run_stage(self, stage: Stage, steps: range) -> None:
        restore_blocks(self.model)
        self.model.set_trainable(stage.trainable)
        experiment = self.experiment
        cache = experiment.create_feature_cache()
        # Cache the training split first. An input that the target shares is then never computed
        # in a target batch, whose composition could change its rounding.
        if steps:
            data = TrainingData(
                self.data["train"],
                cache,
                experiment.views,
                experiment.domains,
                experiment.attack_names,
                self.data.get("unlabeled"),
            )
        self._loaders = create_loaders(self.data, cache, experiment)
        if steps:
            trainer = Trainer(data, stage, steps, self.runner.seed, self.runner.logger)
            self._train_stage(stage, steps, trainer)
        self._validate()

    def _train_stage(self, stage: Stage, steps: range, trainer: Trainer) -> None:
        stateful = trainer.optimization.stateful | {"step": StateAdapter(trainer.step)}
        for name in list(self._resumed_stage_state):
            stateful[name].load_state_dict(self._resumed_stage_state.pop(name))
        self.runner.optim_wrapper = OptimWrapper(trainer.optimizer)
        parameter_count = sum(parameter.numel() for parameter in trainer.parameters)
        self.runner.logger.info(
            f"Stage '{stage.name}': {len(steps)} steps of {trainer.batch_size} images, "
            f"{parameter_count:,} trainable parameters"
        )
        if stage.paramwise_cfg:
            for description in trainer.optimization.group_descriptions:
                self.runner.logger.info(description)
        self.model.train()
        self._start_time = self._logged_at = time.monotonic()
        self._first_step = self.iter
        while self.iter < steps.stop and not self.stop_training:
            if self.iter > steps.start and self.iter % stage.val_interval == 0:
                self._validate()
                self.model.train()
                if self.stop_training:
                    break
            with self._interrupts.defer_signals():
                if time.monotonic() - self.checkpoint.saved_at >= stage.checkpoint_seconds:
                    self._save_checkpoint()
                self._stateful = stateful
                self._run_step(trainer, stage, steps)

    def _run_step(self, trainer: Trainer, stage: Stage, steps: range) -> None:
        self.runner.message_hub.update_info("iter", self.iter)
        batch = trainer.load_batch(self.iter)
        learning_rates = {
            f"lr_{index}" if index else "lr": group["lr"]
            for index, group in enumerate(trainer.optimizer.param_groups)
        }
        self.runner.call_hook("before_train_iter", batch_idx=self.iter, data_batch=batch)
        with self.model.backbone.bypass_adapters() if stage.bypass_adapters else nullcontext():
            losses = trainer.step.run(trainer, batch)
        if not isinstance(losses, Mapping) or "loss" not in losses:
            raise UserError(
                f"{type(trainer.step).__name__}.run must return a dict of scalars "
                f"that includes 'loss', not {losses!r}."
            )
        trainer.optimization.update_learning_rates(self.iter + 1 - steps.start)
        arguments = {"batch_idx": self.iter, "data_batch": batch, "outputs": losses}
        self.runner.call_hook("after_train_iter", **arguments)
        self.iter += 1
        self._unchecked_losses.append(losses["loss"].detach())
        is_scheduled = self.iter % stage.log_interval == 0
        if is_scheduled or time.monotonic() - self._logged_at > MAX_LOG_INTERVAL_SECONDS:
            self._log_step(
                {name: float(loss) for name, loss in losses.items()}, learning_rates, is_scheduled
            )

    def _check_losses(self) -> None:
        """Raises if a loss is not finite. Called periodically, since it synchronizes the GPU."""
        if not self._unchecked_losses:
            return
        is_finite = torch.stack(self._unchecked_losses).isfinite().tolist()
        if not all(is_finite):
            step = self.iter - len(is_finite) + is_finite.index(False) + 1
            raise UserError(f"The loss is not finite at step {step}. Lower train_cfg.optimizer.lr.")
        self._unchecked_losses.clear()

    def _record_scalars(self, group: str, scalars: Mapping[str, float]) -> None:
        named_scalars = {f"{self.prefix}{group}/{name}": value for name, value in scalars.items()}
        self.runner.message_hub.update_scalars(named_scalars)
        self.runner.visualizer.add_scalars(named_scalars, step=self.iter)

    def _log_step(
        self, values: dict[str, float], learning_rates: dict[str, float], is_scheduled: bool
    ) -> None:
        self._check_losses()
        self._record_scalars("train", values | learning_rates)
        if is_scheduled:  # time-triggered entries would make the results nondeterministic
            self.selection.state.setdefault("training", []).append({"step": self.iter, **values})
        self._logged_at = time.monotonic()
        step_seconds = (self._logged_at - self._start_time) / (self.iter - self._first_step)
        remaining_time = timedelta(seconds=round(step_seconds * (self.max_iters - self.iter)))
        terms = "  ".join(f"{name} {value:.4f}" for name, value in values.items())
        self.runner.logger.info(
            f"Step {self.iter}/{self.max_iters}  {terms}  {remaining_time} left"
        )

    def _validate(self) -> None:
        if any(entry["step"] == self.iter for entry in self.selection.state["history"]):
            return
        self._check_losses()
        has_hooks = bool(self.runner.hooks)
        loaders = self._loaders
        # A hook such as EMAHook swaps in other weights, which a checkpoint must not save.
        with self._interrupts.defer_signals() if has_hooks else nullcontext():
            self.runner.call_hook("before_val")
            self.runner.call_hook("before_val_epoch")
            if has_hooks and self._has_frozen_trainable_parameters():
                # A hook may have replaced weights that the cached features depend on.
                cache = self.experiment.create_feature_cache()
                loaders = create_loaders(self.data, cache, self.experiment)
            scores = score_splits(self.data, loaders)
            with nullcontext() if has_hooks else self._interrupts.defer_signals():
                validation = self.selection.record_evaluation(self.iter, scores, self.copy_weights)
            if validation:
                self._record_scalars("val", validation)
                self.runner.logger.info(
                    f"Step {self.iter} validation  EER {validation['eer']:.2%}  "
                    f"AUC {validation['auc']:.2%}  loss {validation['loss']:.4f}"
                )
            self.runner.call_hook("after_val_epoch", metrics=validation)
            self.runner.call_hook("after_val")

    def _has_frozen_trainable_parameters(self) -> bool:
        """Returns whether this stage freezes a parameter that another stage trains."""
        return any(
            name in self.mutable_tensor_names and not parameter.requires_grad
            for name, parameter in self.model.named_parameters()
        )

    def copy_weights(self) -> dict[str, Tensor]:
        """Returns a copy of every tensor that training can change."""
        tensors = self.model.state_dict()
        return {
            name: tensor.clone()
            for name, tensor in tensors.items()
            if name in self.mutable_tensor_names
        }

    def _save_checkpoint(self) -> None:
        if self.iter <= self.checkpoint.step:
            return
        self._check_losses()
        model_state = self.model.state_dict()
        state: dict[str, Any] = {
            "state_dict": {**model_state},
            "meta": {"epoch": 0, "iter": self.iter},
        }
        self.runner.call_hook("before_save_checkpoint", checkpoint=state)
        state["weights"] = {
            name: tensor
            for name, tensor in state.pop("state_dict").items()
            if name in self.mutable_tensor_names
            or tensor is not model_state.get(name)  # or a hook set it
        }
        state["stage"] = {name: member.state_dict() for name, member in self._stateful.items()}
        state["hooks"] = {name: hook.state_dict() for name, hook in self._hooks.items()}
        state |= {"selection": self.selection.state, "stopped": self.stop_training}
        self.checkpoint.save(self.iter, state)

    def _load_checkpoint(self, state: dict[str, Any]) -> None:
        self.iter = state["iter"]
        self._resumed_stage_state = state["stage"]
        self.selection.state = state["selection"]
        self.stop_training = state.get("stopped", False)
        for name in self._hooks.keys() & state.get("hooks", {}).keys():
            self._hooks[name].load_state_dict(state["hooks"][name])
        state["state_dict"] = self.model.state_dict() | state.pop("weights")
        self.runner.call_hook("after_load_checkpoint", checkpoint=state)
        self.model.load_state_dict(state["state_dict"])
        self.runner.logger.info(f"Resuming after step {self.iter}")

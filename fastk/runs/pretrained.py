"""A config that needs no training, opened as if it were a finished run."""

from pathlib import Path

from mmengine.config import Config

from fastk import __version__
from fastk.config.resolving import remove_pretrained_weights, require_model_files, resolve_config
from fastk.errors import UserError
from fastk.evaluation.run_results import build_results
from fastk.models.fas_model import FASModel
from fastk.models.initialization import IS_INFERENCE_ONLY
from fastk.models.released import load_released_checkpoint
from fastk.runs.saved_run import SavedRun
from fastk.runtime.common.construction import construct_from_options, normalize_json
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.model_files import FILES


def require_no_training(config: Config) -> None:
    """Raises if `config` has training steps and `load_from` is not a released checkpoint."""
    stages = ({**config.train_cfg, **stage} for stage in config.train_cfg.stages.values() if stage)
    has_checkpoint = config.load_from and Path(config.load_from).expanduser().is_file()
    if not has_checkpoint and any(stage.get("steps") or stage.get("epochs") for stage in stages):
        raise UserError(
            f"{config.name} is a config that needs training, and is not a run folder. Train it "
            "and name its run, or give a released checkpoint with --cfg-options load_from=FILE"
        )


class PretrainedRun(SavedRun):
    """A model with released weights and a threshold of 0. It has no run directory."""

    def __init__(self, config: Config) -> None:
        self.location = Path(config.name)
        self.name = config.name
        self.trained_on = set()
        results = build_results(
            "pretrained",
            targets={},
            data={},
            notes=[],
            history=[{"step": 0}],
            training=[],
            validation=None,
            validation_kind="none",
            validation_method="none",
            seed=0,
            step=0,
            threshold=0.0,
            versions={"fastk": __version__},
            device="cpu",
            precision="fp32",
        )
        self.results = dict(results)
        self._initialize_model(normalize_json(resolve_config(config)), "pretrained")

    def find_score_file(self, name: str) -> None:
        return None

    def hash_network(self) -> str:
        model_config = self.config["model"]
        weights, skipped = [], set()
        source = FILES.get(model_config["backbone"].get("pretrained"))
        if source and not self.config["load_from"]:  # its digest was verified when it was loaded
            weights.append(source.sha256)
            skipped |= {*self.model.backbone.parameters()}
            if self.model.prompts and not model_config.get("text_encoder"):
                skipped |= {*self.model.text_encoder.parameters()}
        for tensor in self.model.state_dict(keep_vars=True).values():
            if tensor not in skipped:
                weights.append(hash_values(tensor.detach().float().cpu().numpy()))
        return hash_values(weights, remove_pretrained_weights(model_config))

    def _build_model(self) -> FASModel:
        require_model_files(self.config)
        checkpoint_file = self.config["load_from"]
        if not checkpoint_file:
            with IS_INFERENCE_ONLY.set(True):
                return construct_from_options(FASModel, self.config["model"])
        model = construct_from_options(FASModel, remove_pretrained_weights(self.config["model"]))
        _, note = load_released_checkpoint(model, Path(checkpoint_file))
        self.results = dict(build_results("pretrained", self.results, notes=[note]))
        return model

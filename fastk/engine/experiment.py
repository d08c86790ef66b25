"""A config's data, model and stages, built and validated before data preparation and training."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from fastk.batching.feature_cache import FeatureCache
from fastk.common.device import choose_device
from fastk.common.randomness import fork_rng
from fastk.common.source_code import snapshot_imported_modules
from fastk.config.resolving import remove_pretrained_weights, require_model_files
from fastk.data import dataset
from fastk.data.dataset import PreparedSet
from fastk.data.file_cropper import FileCropper
from fastk.data.modality_checks import describe_modalities, require_modalities
from fastk.data.splits.protocol import Partition, Protocol, build_partition, require_both_classes
from fastk.data.views import Views
from fastk.engine.distributed import ranks
from fastk.engine.schedule import build_stages, check_stages, list_untrained_components
from fastk.engine.steps.training_data import list_attack_names
from fastk.engine.test_time.scoring import describe_adaptation
from fastk.errors import UserError
from fastk.evaluation.evaluators import Evaluation
from fastk.models.embedding_space import require_shared_embedding_space
from fastk.models.fas_model import FASModel
from fastk.models.released import ADAPTER_KEY_PATTERN, load_released_checkpoint
from fastk.registry import CAPTIONERS, TEST_TIME_ADAPTERS
from fastk.runs.directory import RunDirectory
from fastk.runs.weights import iterate_renamed_weights
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.faces.inputs import select_captioner_input
from fastk.runtime.faces.quality import check_limits
from fastk.structures import Note, Sample


class Experiment:
    """Validates a config, and builds its partition and model on first use.

    Args:
        config: A config as a dict, with the defaults of `_base_/runtime.py`.
        pretrained: If False, the model has random weights and nothing is downloaded.
    """

    def __init__(self, config: dict[str, Any], pretrained: bool = True) -> None:
        seed = config["seed"]
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise UserError(f"seed must be an integer from 0 to 2**32 - 1, not {seed!r}.")
        snapshot_imported_modules()  # the run records its code only after preparing its data
        self.config = config
        self.pretrained = pretrained
        self.device = choose_device(config["device"], ranks.get_local_gpu_index())
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # graphs, streams and seeds go to the current device
        self.one_class_bpcer: float | None = None  # set only under protocol.one_class
        self.test_time_adapter: Any = None
        self.test_modalities: dict[str, tuple[str, ...]] = {}  # by name, such as "rgb+depth"
        if config["protocol"].get("datasets"):  # without any, the model can still be measured
            protocol: Protocol = construct_from_options(Protocol, config["protocol"])
            self.one_class_bpcer = protocol.one_class_bpcer
            self.test_modalities = protocol.test_modalities
            if protocol.test_time_adaptation:
                self.test_time_adapter = TEST_TIME_ADAPTERS.build(protocol.test_time_adaptation)
        check_limits(config["limits"])
        self.stages = build_stages(config["train_cfg"])
        self.views: Views = construct_from_options(Views, config["augment"])
        self.evaluation = Evaluation(config["evaluators"])
        self.fold_count = fold_count = config["cross_validation"]
        if fold_count is not None and not (isinstance(fold_count, int) and fold_count >= 2):
            raise UserError(
                f"cross_validation must be a number of folds, at least 2, not {fold_count!r}."
            )
        min_threshold = config["min_threshold"]
        if not isinstance(min_threshold, int | float | None):
            raise UserError(f"min_threshold must be a number or None, not {min_threshold!r}.")
        # `load_from` is either a released weights file or an earlier run's directory.
        self.released_weights: Path | None = None
        self.source_run: RunDirectory | None = None
        if load_from := config["load_from"]:
            if Path(load_from).is_file():
                self.released_weights = Path(load_from)
            else:
                self.source_run = RunDirectory(Path(load_from))
        self.inherited_digests = self.source_run.read_trained_on() if self.source_run else set()
        self._notes: list[str] = []
        self.is_head_loaded = False  # whether `load_from` set every head and prompt parameter

    @cached_property
    def partition(self) -> Partition:
        with ranks.run_rank_zero_first():
            return build_partition(self.config)

    @cached_property
    def domains(self) -> list[str]:
        """The names of the training domains, in the order of their indices."""
        return sorted({sample.domain for sample in self.partition.splits["train"]})

    @cached_property
    def attack_names(self) -> tuple[str, ...]:
        """The species that `Batch.attacks` indexes."""
        return list_attack_names(self.partition.splits["train"])

    def _load_source(self, model: FASModel, source: RunDirectory) -> set[str]:
        """Loads the tensors that match by name and shape, and returns their names in `model`."""
        expected_tensors = {
            ADAPTER_KEY_PATTERN.sub("", name): (name, tensor.shape)
            for name, tensor in model.state_dict().items()
        }
        weights = {}
        unused_names = []
        for name, tensor in iterate_renamed_weights(source, model):
            model_name, expected_shape = expected_tensors.get(
                ADAPTER_KEY_PATTERN.sub("", name), ("", None)
            )
            if tensor.shape == expected_shape:
                weights[model_name] = tensor
            elif name.startswith("backbone."):
                raise UserError(
                    f"load_from={source.path} needs the same backbone, but the model has no "
                    f"tensor {name} of shape {tuple(tensor.shape)}."
                )
            else:
                unused_names.append(name)
        model.load_state_dict(weights, strict=False)
        self._notes.append(f"Training starts from {len(weights)} tensors of {source.path}.")
        if unused_names:
            self._notes.append(
                f"{len(unused_names)} tensors of load_from, such as {unused_names[0]}, do not fit."
            )
        return set(weights)

    @cached_property
    def model(self) -> FASModel:
        config = self.config["model"]
        if self.source_run and self.source_run.read_config()["model"].get("correction"):
            config["correction"] = True
        if self.pretrained:
            require_model_files(self.config)
        with fork_rng(self.config["seed"]):
            model = construct_from_options(
                FASModel, config if self.pretrained else remove_pretrained_weights(config)
            )
        loaded_names = self._load_source(model, self.source_run) if self.source_run else set()
        if self.released_weights:
            loaded_names, note = load_released_checkpoint(model, self.released_weights)
            self._notes.append(note)
        require_shared_embedding_space(model, config)
        head = [*model.head.named_parameters("head"), *model.prompts.named_parameters("prompts")]
        self.is_head_loaded = bool(loaded_names) and all(name in loaded_names for name, _ in head)
        check_stages(self.stages, model, loaded_names)
        model.check_batches(len(self.views.pipelines))
        self.views.check_planes(model.training_planes)
        for name in list_untrained_components(self.stages, model, loaded_names):
            self._notes.append(f"model.{name} keeps its first weights: no stage trains it.")
        return model

    def collect_notes(self, data: Mapping[str, PreparedSet]) -> list[str]:
        """Returns the caveats on the model and on `data`, the prepared splits by name."""
        notes = [
            *self.partition.caveats,
            *dataset.collect_caveats(data, self.inherited_digests),
            *describe_modalities(data, self.model.modalities),
            *self._notes,
        ]
        if adapter := self.test_time_adapter:
            notes.append(Note.from_text("test_time_adaptation", describe_adaptation(adapter)))
        validation_data = data.get("validation")
        if not validation_data and self.fold_count:
            validation_data = data["train"]
        if (
            self.source_run
            and validation_data
            and self.inherited_digests & {*validation_data.contents}
        ):
            # Reusing the earlier run's validation split is not a leak.
            source_record = self.source_run.read_results()["data"].get("validation", {})
            if source_record.get("fingerprint") != validation_data.build_record()["fingerprint"]:
                notes.append(
                    "The run in load_from has seen files that validate this one, so the "
                    "validation metrics and the threshold are optimistic."
                )
        return notes

    def _check_test_modalities(self) -> None:
        for name, modalities in self.test_modalities.items():
            if not {*modalities} <= {*self.model.modalities}:
                raise UserError(
                    f"protocol.test_modalities has {name}, but model.modalities is "
                    f"{[*self.model.modalities]}. Add the modality there, or remove that list."
                )
            if (
                "target" not in self.partition.splits
                or self.partition.validation.kind == "cross_validation"
            ):
                raise UserError(
                    "protocol.test_modalities needs a target and cross_validation=None. Set "
                    "protocol.target, or add a test split."
                )

    def check_protocol(self) -> None:
        """Raises if the model cannot be trained or tested under the protocol."""
        model = self.model
        require_modalities(self.partition.splits["train"], model.modalities)
        self._check_test_modalities()
        if self.test_time_adapter and hasattr(self.test_time_adapter, "check"):
            self.test_time_adapter.check(model)
        if not any(stage.has_steps for stage in self.stages):
            return
        if "unlabeled" in model.training_reads and "unlabeled" not in self.partition.splits:
            raise UserError(
                "A loss reads unlabelled target data, and the protocol declares none. Set "
                "protocol.unlabeled to 'test', 'train' or a directory."
            )
        has_one_class_loss = any(
            getattr(loss, "one_class", False) for loss in model.losses.values()
        )
        if self.one_class_bpcer and not (self.views.relabels or has_one_class_loss):
            raise UserError(
                "Under protocol.one_class every label is live, so this model would learn to accept "
                "everything. Add an augmentation that simulates attacks, as one_class/demo does, "
                "or a loss that sets `one_class = True`."
            )

    def prepare_partition(self) -> dict[str, PreparedSet]:
        """Checks the protocol, and prepares each split of the partition for training."""
        self._set_data_options()
        self.check_protocol()
        prepared = self.prepare_splits(self.partition.splits)
        for split, data in prepared.items():
            if not data.crops:
                raise UserError(
                    f"No face was found in the {len(data.samples)} files of the {split} data. "
                    "Check them, or protocol.crop.detector."
                )
        for domain in self.partition.target_domains:
            samples = prepared["target"].select_domain(domain).list_samples_with_face()
            require_both_classes(samples, f"the target data of '{domain}' that has a face")
        return prepared

    def _set_data_options(self) -> None:
        """Sets the model's options that the training data determines, before it is built."""
        self.config["model"]["num_domains"] = len(self.domains)
        self.config["model"]["attack_names"] = [*self.attack_names]

    def create_feature_cache(self) -> FeatureCache:
        """Returns a new feature cache for the model's current frozen layers."""
        return FeatureCache(self.model, shard=ranks.shard_across_ranks)

    def prepare_splits(
        self, splits: Mapping[str, Sequence[Sample]], captions: bool = True
    ) -> dict[str, PreparedSet]:
        """Crops the samples' faces at the backbone's input size, and captions them.

        Args:
            splits: The samples of each split, by name.
            captions: Whether to caption the splits whose captions the model reads.
        """
        self._set_data_options()
        model = self.model
        protocol = construct_from_options(Protocol, self.config["protocol"])
        model.check_batches(len(self.views.pipelines), len(self.domains))
        backbone = model.backbone
        cropper = FileCropper.from_config(
            self.config,
            backbone.input_size,
            model.branch_inputs,
            backbone.crop,
            model.training_planes,
        )
        reads = dict.fromkeys(splits, model.reads) | {"train": model.training_reads}
        captioned_splits = [split for split in splits if captions and "captions" in reads[split]]
        if captioned_splits:
            if not self.config["captioner"]:
                raise UserError("The model reads captions, so the config needs a `captioner`.")
            captioner = CAPTIONERS.build(self.config["captioner"], device=self.device)
            captioner.check()
        frames = dict.fromkeys(splits, protocol.test_frames) | {"train": protocol.train_frames}
        # Every face is cropped before the slow captioning, so that a bad file is reported early.
        with ranks.run_rank_zero_first():
            prepared = dataset.prepare_splits(splits, cropper, frames, self.inherited_digests)
        for split in captioned_splits:
            split_data = prepared[split]
            captioner_inputs = select_captioner_input(split_data.crops, self.config)
            split_data.captions = ranks.shard_across_ranks(captioner.caption, captioner_inputs)
            dataset.require_informative_captions(split_data, split)
            if self.config["shuffle_captions"]:  # per split, so that no caption leaks to another
                dataset.shuffle_captions(split_data, self.config["seed"])
        return prepared

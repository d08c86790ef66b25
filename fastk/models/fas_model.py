"""The model class. Each method is a choice of its components."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError, suggest_name
from fastk.models.backbones import Backbone
from fastk.models.branch import Branch
from fastk.models.clip import create_text_encoder, load_clip
from fastk.models.component_checks import (
    BLOCK_PATTERN,
    check_loss_requirements,
    check_ownership,
    collect_reads,
    reject_text_components,
)
from fastk.models.early_fusion import EarlyFusion
from fastk.models.known_faces import KnownFaces
from fastk.models.name_patterns import match_names
from fastk.models.text_encoder import TextEncoder
from fastk.registry import (
    ADAPTERS,
    BACKBONES,
    FUSION_HEADS,
    LOSSES,
    PROMPT_GENERATORS,
    ComponentRegistry,
)
from fastk.runtime.common.construction import construct_from_options
from fastk.runtime.faces.inputs import InputSpec
from fastk.runtime.modalities import parse_modalities
from fastk.structures import ATTACKS, PIXEL_TARGET, RGB, Batch, Features

ComponentConfig = Mapping[str, Any]
NamedComponents = Mapping[str, ComponentConfig | None]  # None removes an inherited one


def is_frozen(module: nn.Module) -> bool:
    """Returns whether no parameter of `module` requires a gradient."""
    return not any(parameter.requires_grad for parameter in module.parameters())


def _list_frozen_modules(module: nn.Module) -> tuple[list[nn.Module], set[bool]]:
    """Returns the outermost frozen modules, and the `requires_grad` values of all parameters."""
    flags = {parameter.requires_grad for parameter in module.parameters(recurse=False)}
    frozen_modules = []
    for child_modules, child_flags in map(_list_frozen_modules, module.children()):
        frozen_modules += child_modules
        flags |= child_flags
    # A dict's members are checked one by one, because some have no weights to freeze.
    is_whole = flags == {False} and not isinstance(module, nn.ModuleDict)
    return [module] if is_whole else frozen_modules, flags


def _build_components(
    registry: ComponentRegistry, configs: NamedComponents | None, **context: Any
) -> Any:
    components = nn.ModuleDict()
    for name, config in (configs or {}).items():
        if config:
            components[name] = registry.build(config, **context)
    return components


def _build_text_encoder(config: ComponentConfig | None, backbone: Backbone) -> TextEncoder:
    if not config:
        return backbone.create_text_encoder()
    if "type" in config:
        return BACKBONES.build(config).create_text_encoder()
    return create_text_encoder(*construct_from_options(load_clip, config))


class FASModel(nn.Module):
    """Images -> backbone -> prompts -> text encoder -> head -> logits.

    A component's constructor may name `backbone`, `width`, `text_encoder`, `text_width`,
    `num_domains`, `attack_names` and `modalities` to receive them, and a loss also `head`.

    Args:
        backbone: A config of `BACKBONES`.
        head: A config of `FUSION_HEADS`.
        losses: Configs of `LOSSES`, by name. A value of None removes an inherited entry.
        prompts: Configs of `PROMPT_GENERATORS`, by name.
        adapters: Configs of `ADAPTERS`, by name.
        branches: Additional crops, by name. Each has a `scale` for the face's box and optionally
            a separate `backbone`. Components read a branch's pooled feature by its name.
        text_encoder: The `name` and `pretrained` of an open_clip model, or a config of `BACKBONES`
            for an image-text model. By default, the backbone provides it.
        num_domains: The number of training domains. Training sets it.
        correction: Adds a linear function of the image feature to the score. `adapt` sets it.
        known_faces: The number of live features in `KnownFaces`. Only stored runs set it.
        attack_names: The species that `Batch.attacks` indexes. Training sets it.
        modalities: What the model reads: "rgb", and any of "depth" and "ir". None means "rgb". A
            backbone without `forward_modalities` receives them through `EarlyFusion`.
        modality_dropout: In training, the probability that an image loses each modality but RGB.
    """

    captioner: Callable[[Tensor], Sequence[str] | None] | None = None  # a saved run sets it

    def __init__(
        self,
        backbone: ComponentConfig,
        head: ComponentConfig,
        losses: NamedComponents,
        prompts: NamedComponents | None = None,
        adapters: NamedComponents | None = None,
        branches: NamedComponents | None = None,
        text_encoder: ComponentConfig | None = None,
        num_domains: int = 3,
        correction: bool = False,
        known_faces: int = 0,
        attack_names: Sequence[str] = ATTACKS,
        modalities: Sequence[str] | None = None,
        modality_dropout: float | None = None,
    ) -> None:
        super().__init__()
        self.modalities = parse_modalities(modalities or [RGB], "model.modalities")
        modality_dropout = modality_dropout or 0.0
        if not (isinstance(modality_dropout, int | float) and 0 <= modality_dropout < 1):
            raise UserError(f"model.{modality_dropout=}; expected a probability below 1.")
        self.modality_dropout = modality_dropout
        self.backbone: Backbone = BACKBONES.build(backbone, modalities=self.modalities)
        self._backbone_fuses = hasattr(self.backbone, "forward_modalities")
        needs_fusion = len(self.modalities) > 1 and not self._backbone_fuses
        self.early_fusion = EarlyFusion(self.modalities) if needs_fusion else None
        context: dict[str, Any] = {
            "backbone": self.backbone,
            "width": self.backbone.width,
            "num_domains": num_domains,
            "attack_names": attack_names,
            "modalities": self.modalities,
        }
        if any((prompts or {}).values()):
            self.text_encoder = _build_text_encoder(text_encoder, self.backbone)
            context |= {"text_encoder": self.text_encoder, "text_width": self.text_encoder.width}
        else:
            reject_text_components(FUSION_HEADS, head)
            reject_text_components(LOSSES, *losses.values())
        self.branches: Any = nn.ModuleDict()
        for name, options in (branches or {}).items():
            if options:
                self.branches[name] = construct_from_options(
                    Branch, options, default_backbone=self.backbone
                )
        self.adapters = _build_components(ADAPTERS, adapters, **context)
        self.prompts = _build_components(PROMPT_GENERATORS, prompts, **context)
        self.head = FUSION_HEADS.build(head, **context)
        self.losses = _build_components(LOSSES, losses, **context, head=self.head)
        self.known_faces = KnownFaces(known_faces, self.backbone.width)
        self.has_correction = False
        if correction:
            self.ensure_correction()

        check_ownership(self)
        self.training_reads = collect_reads(self)
        # The indices of the blocks whose output a component reads.
        matches = map(BLOCK_PATTERN.fullmatch, self.training_reads)
        self.output_blocks = {int(match[1]) for match in matches if match}
        if "tokens" in self.training_reads:
            self.output_blocks.add(-1)

        # Inference needs no captions if only losses use them.
        head_reads = set(self.head.reads)
        caption_prompts = {
            name for name, prompt in self.prompts.items() if "captions" in prompt.reads
        }
        self.training_prompts = caption_prompts - head_reads
        self.reads = set(self.training_reads)
        if caption_prompts and head_reads.isdisjoint({"captions", *caption_prompts}):
            self.reads.discard("captions")

        self.adapted_blocks = {
            index for adapter in self.adapters.values() for index in adapter.block_indices
        }
        last_block_indices = {-1, len(self.backbone.blocks) - 1}
        used_blocks = self.adapted_blocks | self.output_blocks
        self.backbone.pooled_only = last_block_indices.isdisjoint(used_blocks)

    @property
    def branch_inputs(self) -> dict[str, InputSpec]:
        """The input of each branch, by its name."""
        return {name: branch.input_spec for name, branch in self.branches.items()}

    @property
    def training_planes(self) -> tuple[str, ...]:
        """The names of `Batch.planes` in training. Scoring needs only `modalities[1:]`."""
        reads_target = PIXEL_TARGET in self.training_reads
        return (*self.modalities[1:], *([PIXEL_TARGET] if reads_target else []))

    def ensure_correction(self) -> nn.Linear:
        """Returns the linear term that is added to the score, creating a zero one if needed."""
        if not self.has_correction:
            linear = nn.Linear(self.backbone.width, 1, device=self.backbone.mean.device)
            for parameter in linear.requires_grad_(False).parameters():
                parameter.zero_()
            self.head.correction = linear
            self.has_correction = True
        return self.head.correction

    def check_batches(self, view_count: int, domain_count: int = 1) -> None:
        """Raises if a loss cannot be computed on the training batches.

        Args:
            view_count: The number of views of each image. A loss's `views` is its minimum.
            domain_count: The number of training domains. A loss's `domains` is its maximum.
        """
        check_loss_requirements(self.losses, view_count, domain_count)

    def set_trainable(self, patterns: Sequence[str]) -> None:
        """Trains the parameters at or under these patterns, such as `backbone.blocks.-4:`."""
        self.requires_grad_(False)
        members = dict(self.named_modules()) | dict(self.named_parameters())
        for pattern in patterns:
            matched = match_names(pattern, members)
            if not matched:
                depth = pattern.count(".")
                candidates = (name for name in members if name and name.count(".") <= depth)
                raise UserError(
                    f"The model has no '{pattern}' to train. {suggest_name(pattern, candidates)}"
                )
            for name in matched:
                members[name].requires_grad_(True)
        if patterns and self.early_fusion:  # so that no method's config has to name it
            self.early_fusion.requires_grad_(True)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. Frozen modules stay in eval mode, except for the head's dropout."""
        super().train(mode)
        if mode:
            for module in _list_frozen_modules(self)[0]:
                nn.Module.train(module, False)
            for module in self.head.modules():
                if isinstance(module, nn.Dropout):
                    module.train()
        return self

    def get_frozen_depth(self) -> int:
        """Returns the number of leading backbone segments that are frozen and have no adapter."""
        if self.training_planes or self._backbone_fuses:  # the cache holds no planes
            return 0
        segments = self.backbone.segments
        if self.output_blocks:  # a cached prefix must end at the first block that is read
            if len(self.backbone.blocks) == 1:  # the outputs come from inside that block
                segments = segments[:1]
            else:
                first_block = self.backbone.block_indices([*self.output_blocks])[0]
                segments = segments[: first_block + 2]  # segment 0 is the stem
        for depth, segment in enumerate(segments):
            if not is_frozen(segment) or depth - 1 in self.adapted_blocks:
                return depth
        return len(segments)

    def get_frozen_prompts(self) -> list[str]:
        """Returns the names of the prompts that depend on no trainable parameter and no image."""
        return [
            name
            for name, prompt in self.prompts.items()
            if is_frozen(prompt)
            and is_frozen(self.text_encoder)
            and {*prompt.reads} <= {"captions"}
        ]

    def _get_present_modalities(self, batch: Batch) -> dict[str, Tensor]:
        """Returns the mask [B] of each modality, after `modality_dropout`."""
        if not (self.early_fusion or self._backbone_fuses):
            return {}
        present = {RGB: torch.ones_like(batch.images[0, :, 0, 0, 0], dtype=torch.bool)}
        for name in self.modalities[1:]:
            mask = batch.present[name] if name in batch.planes else ~present[RGB]
            if self.training and self.modality_dropout:
                mask = mask & (torch.rand(len(mask), device=mask.device) >= self.modality_dropout)
            present[name] = mask
        return present

    def _run_backbone(
        self, batch: Batch, present: dict[str, Tensor]
    ) -> tuple[Tensor, dict[int, Tensor], dict[str, Tensor]]:
        """Returns the pooled feature, the blocks that are read, and the backbone's `makes`.

        The first dimension of each is views * B.
        """
        images = batch.images.flatten(0, 1)
        masks = {name: mask.repeat(batch.images.shape[0]) for name, mask in present.items()}
        inputs = {RGB: images}
        for name in self.modalities[1:]:
            plane = batch.planes[name].flatten(0, 1) if name in batch.planes else images[:, :1]
            inputs[name] = torch.where(masks[name][:, None, None, None], plane, 0)
        if self._backbone_fuses:
            pooled, made = self.backbone.forward_modalities(inputs, masks)  # type: ignore[operator]
            return pooled, {}, made
        if self.early_fusion:
            images = self.early_fusion(inputs, masks)
        return *self.backbone.forward_intermediates(images, batch.depth, self.output_blocks), {}

    def _run_head(self, batch: Batch, features: Features) -> Features:
        """Runs the branches, the prompts and the head on the first of `features.views`."""
        if "tokens" in self.reads:
            features.tokens = features.blocks[-1]
        for name, branch in self.branches.items():
            is_given = name in batch.branches
            x = batch.branches[name] if is_given else branch.approximate_input(batch.images[0])
            features.branches[name] = branch(x).float()
        cached = batch.constant_text | batch.text
        for name, prompt in self.prompts.items():
            if batch.labels is not None or name not in self.training_prompts:
                text = cached[name] if name in cached else prompt(features, batch)
                encoded = text if isinstance(text, Tensor) else self.text_encoder(text)
                features.text[name] = encoded.float()
        # float32 is cheap for the head, and scores rounded to bf16 would have ties.
        with torch.autocast(features.views.device.type, enabled=False):
            features.logits = self.head(features)
            score_terms: list[nn.Module] = []
            if self.has_correction:
                score_terms.append(self.head.correction)
            if len(self.known_faces.bonuses):
                score_terms.append(self.known_faces)
            for term in score_terms:
                half_score = term(features.image) / 2
                features.logits = features.logits + torch.cat([-half_score, half_score], dim=1)
        return features

    def _create_batch(self, images: Tensor, captions: Sequence[str] | None) -> Batch:
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise UserError(
                f"images has dtype {images.dtype} and shape {[*images.shape]}; expected floats "
                "[B, 3, H, W] in 0..1."
            )
        size = (self.backbone.input_size, self.backbone.input_size)
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        if "captions" not in self.reads:
            return Batch(images[None])
        if not captions and self.captioner:
            captions = self.captioner(images)
        if not captions:
            raise UserError("This model reads captions. Call it as model(images, captions).")
        return Batch(images[None], captions=self.text_encoder.tokenize(captions).to(images.device))

    def forward(self, batch: Batch | Tensor, captions: Sequence[str] | None = None) -> Any:
        """A `Batch` gives `Features`. Images [B, 3, H, W] in 0..1 give logits [B, 2]: spoof, live.

        Images are face crops, and are resized if needed. A saved run captions them itself, unless
        `captions` has one sentence for each.
        """
        if isinstance(batch, Tensor):
            return self.forward(self._create_batch(batch, captions)).logits
        # This pass comes first, because an adapter's loss is that of the last pass.
        reads_unlabeled = "unlabeled" in self.training_reads
        unlabeled = self.forward(batch.unlabeled) if batch.unlabeled and reads_unlabeled else None
        shape = batch.images.shape[:2]  # [views, B]
        present = self._get_present_modalities(batch)
        pooled, blocks, made = self._run_backbone(batch, present)
        views = pooled.float().unflatten(0, shape)

        def select_view[K](outputs: dict[K, Tensor], view: int) -> dict[K, Tensor]:
            return {key: x.float().unflatten(0, shape)[view] for key, x in outputs.items()}

        def classify_view(batch: Batch, view: int) -> Features:
            features = Features(
                views.roll(-view, 0) if view else views,  # the head reads the first
                blocks=select_view(blocks, view),
                made=select_view(made, view),
                present=present,
            )
            return self._run_head(batch, features)

        features = classify_view(batch, 0)
        if unlabeled:
            features.unlabeled = unlabeled
        for adapter in self.adapters.values():
            for name in getattr(adapter, "makes", ()):
                features.made[name] = adapter.made.pop(name).unflatten(0, shape)[0]
        if "view_logits" in self.reads:
            constant_text = {
                name: text for name, text in features.text.items() if not self.prompts[name].reads
            }
            batch = replace(batch, constant_text=constant_text)
            other_logits = [classify_view(batch, view).logits for view in range(1, shape[0])]
            features.view_logits = torch.stack([features.logits, *other_logits])
        return features

    def loss(self, features: Features, batch: Batch) -> dict[str, Tensor]:
        """Returns named scalars, whose sum is minimised. A loss's named terms are LOSS.TERM."""
        terms: dict[str, Tensor] = {}
        for name, loss in self.losses.items():
            output = loss(features, batch)
            if isinstance(output, Mapping):
                terms |= {f"{name}.{term}": value for term, value in output.items()}
            else:
                terms[name] = output
        for name, adapter in self.adapters.items():
            if hasattr(adapter, "loss") and (term := adapter.loss()) is not None:
                terms[name] = term
        return terms

"""Relevance maps: the rollout of Chefer, Gur and Wolf (2021) for a ViT, and Grad-CAM for a CNN."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastk.data.dataset import PreparedSet
from fastk.errors import UserError
from fastk.models.fas_model import FASModel
from fastk.reporting.figures.face_maps import ScoredMaps, draw_face_maps
from fastk.reporting.figures.inspector import RunInspector
from fastk.reporting.figures.layout import FigureRequest
from fastk.structures import Batch


class _AttentionRecorder(TorchFunctionMode):
    """Computes fused attention explicitly and keeps its weights, without changing any block."""

    def __init__(self, block_count: int) -> None:
        super().__init__()
        self.block_count = block_count  # any later attention belongs to the text encoder
        self.weights: list[Tensor] = []  # of each block: [1, heads, tokens, tokens]

    def _compute_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
    ) -> Tensor:
        logits = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        if mask is not None:  # a float mask is a position bias, as in BEiT
            logits = logits + mask if mask.is_floating_point() else logits.where(mask, -math.inf)
        self.weights.append(logits.softmax(dim=-1))
        return self.weights[-1] @ v

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(self.weights) < self.block_count:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            return self._compute_attention(args[0], args[1], args[2], mask, kwargs.get("scale"))
        return func(*args, **kwargs)


def _compute_score(model: FASModel, image: Tensor, caption: str) -> Tensor:
    captions = None
    if "captions" in model.reads:
        captions = model.text_encoder.tokenize([caption]).to(image.device)
    return model(Batch(image[None, None].clone().requires_grad_(), captions=captions)).scores[0]


def compute_grad_cam(
    model: FASModel, image: Tensor, caption: str = "", threshold: float = 0
) -> tuple[np.ndarray, float]:
    """As `compute_relevance`, from a CNN's last feature maps (Selvaraju et al., 2017)."""
    maps: list[Tensor] = []

    def record_output(_: nn.Module, __: Any, output: Any) -> None:
        is_feature_map = isinstance(output, Tensor) and output.ndim == 4 and output.shape[-1] > 1
        if is_feature_map and output.requires_grad:
            maps[:] = [output]

    with ExitStack() as hooks:
        for module in model.backbone.modules():
            hooks.enter_context(module.register_forward_hook(record_output))
        score = _compute_score(model, image, caption)
    if not (maps and score.requires_grad):
        raise UserError("Attention maps need a ViT or a convolutional network that torch runs.")
    (gradient,) = torch.autograd.grad(score if score >= threshold else -score, maps)
    weighted = gradient.mean(dim=(2, 3), keepdim=True) * maps[0].detach()
    return weighted[0].sum(dim=0).clamp(min=0).cpu().numpy(), score.item()


def compute_relevance(
    model: FASModel, image: Tensor, caption: str = "", threshold: float = 0
) -> tuple[np.ndarray, float]:
    """Computes how much each patch of an image supports the model's decision.

    Args:
        model: If its backbone is not a ViT, the result is that of `compute_grad_cam`.
        image: [3, H, W] in 0..1.
        caption: The image's caption, if the model reads captions.
        threshold: The score from which the decision is live.

    Returns:
        The relevance on the grid of patches, [rows, columns], and the score.
    """
    backbone = model.backbone
    backbone.pooled_only = False
    with _AttentionRecorder(len(backbone.blocks)) as recorder:
        score = _compute_score(model, image, caption)
    if backbone.token_width is None or not recorder.weights:
        return compute_grad_cam(model, image, caption, threshold)
    gradients = torch.autograd.grad(score if score >= threshold else -score, recorder.weights)
    token_count = recorder.weights[0].shape[-1]
    rollout = identity = torch.eye(token_count, device=image.device)
    for weights, gradient in zip(recorder.weights, gradients, strict=True):
        rollout = rollout + (weights.detach() * gradient)[0].clamp(min=0).mean(dim=0) @ rollout
    relevance = rollout - identity  # [queries, tokens]
    if getattr(backbone, "pools_class_token", False):
        relevance = relevance[:1]
    grid_size = math.isqrt(token_count)  # class and register tokens come first, and are few
    patches = relevance.mean(dim=0)[-(grid_size**2) :]
    return patches.reshape(grid_size, grid_size).cpu().numpy(), score.item()


def _compute_relevance_maps(inspector: RunInspector, prepared: PreparedSet) -> ScoredMaps:
    if len(modalities := inspector.model.modalities) > 1:
        raise UserError(f"Attention maps need an RGB model, and this one reads {[*modalities]}.")
    captions = prepared.captions or [""] * len(prepared.crops)
    return [
        compute_relevance(inspector.model, image, caption, inspector.saved.threshold)
        for image, caption in zip(inspector.stack_images(prepared), captions, strict=True)
    ]


def draw_attention(request: FigureRequest) -> Figure:
    """Draws the first run's test faces, and under them each model's relevance maps."""
    return draw_face_maps(request, _compute_relevance_maps, alpha=0.65, interpolation="bicubic")

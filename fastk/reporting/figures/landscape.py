"""The loss around the saved weights, along two filter-normalised directions (Li et al., 2018)."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from fastk.batching.loader import BatchLoader
from fastk.data.dataset import PreparedSet
from fastk.errors import UserError
from fastk.evaluation.metrics import compute_log_loss
from fastk.evaluation.score_files import make_scores
from fastk.reporting.figures.inspector import RunInspector
from fastk.reporting.figures.layout import FigureRequest, wrap_text
from fastk.runtime.common.progress import create_progress_bar


def sample_direction(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Returns a random direction in which each filter has the same norm as in `weight`."""
    noise = torch.randn(weight.shape, generator=generator).to(weight.device).flatten(1)
    scales = weight.flatten(1).norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)
    return (noise * scales).view_as(weight)


@torch.no_grad()
def compute_losses(
    loader: BatchLoader, prepared: PreparedSet, offsets: Sequence[float]
) -> np.ndarray:
    """Returns the cross-entropy at each pair of offsets, [len(offsets), len(offsets)].

    Only trainable weights with two or more dimensions move, so biases and norm scales stay fixed.
    """
    weights = [
        weight for weight in loader.model.parameters() if weight.requires_grad and weight.ndim > 1
    ]
    if not weights:
        raise UserError("This run trained no weights, so it has no loss landscape.")
    generator = torch.Generator().manual_seed(0)
    planes = [
        (weight.clone(), sample_direction(weight, generator), sample_direction(weight, generator))
        for weight in weights
    ]
    losses = []
    with create_progress_bar("Landscape", len(offsets) ** 2, "point") as bar:
        for x, y in product(offsets, repeat=2):
            for parameter, (saved, first, second) in zip(weights, planes, strict=True):
                parameter.copy_(saved + x * first + y * second)
            scores = prepared.pool_scores(loader.compute_scores().cpu().numpy())
            losses.append(compute_log_loss(make_scores(prepared.samples, scores)))
            bar.update()
    for parameter, (saved, *_) in zip(weights, planes, strict=True):
        parameter.copy_(saved)
    return np.reshape(losses, (len(offsets), -1))


def draw_landscape(request: FigureRequest) -> Figure:
    """Draws the loss on training samples, with the same scale in every panel."""
    runs, surfaces = request.list_runs(), []
    offsets = np.linspace(-1, 1, request.step_count or 15)
    for _, run in runs:
        inspector = RunInspector(run, request.overrides)
        prepared = inspector.prepare_samples(
            inspector.select_samples(request.sample_count or 32, "train")
        )
        surfaces.append(
            compute_losses(inspector.create_loader(prepared), prepared, offsets.tolist())
        )
    figure, panels = request.create_panels(len(runs), 0.85, min_width=2.2, projection="3d")
    x, y = np.meshgrid(offsets, offsets, indexing="ij")
    max_loss = np.max(surfaces)
    for axes, (title, _), losses in zip(panels, runs, surfaces, strict=True):
        style = {"cmap": "viridis", "edgecolor": (1, 1, 1, 0.25), "linewidth": 0.2}
        axes.plot_surface(x, y, losses, vmin=0, vmax=max_loss, **style)
        axes.set(
            title=wrap_text(title, 2.2), zlim=(0, max_loss), xticks=[-1, 0, 1], yticks=[-1, 0, 1]
        )
        axes.tick_params(pad=-2)
        axes.tick_params("z", pad=1)
        axes.set_xlabel("Direction 1", labelpad=-6)
        axes.set_ylabel("Direction 2", labelpad=-6)
        axes.zaxis.set_rotate_label(False)
        axes.set_zlabel("Loss", labelpad=0, rotation=90)
        axes.set_box_aspect(None, zoom=0.9)
    return figure

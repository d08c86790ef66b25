"""Each trained block's similarity to the pretrained network (Laakso and Cottrell, 2000)."""

from collections.abc import Iterator

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from fastk.common.device import get_inference_batch_size
from fastk.errors import UserError
from fastk.models.backbones import Backbone
from fastk.registry import BACKBONES
from fastk.reporting.charts import Chart, Line, StyleCycle, make_linear_axis
from fastk.reporting.figures.inspector import RunInspector
from fastk.reporting.figures.layout import FigureRequest, draw_charts
from fastk.runtime.common.progress import create_progress_bar


def _iter_distances(backbone: Backbone, x: Tensor) -> Iterator[np.ndarray]:
    """Yields, after each block, the distance between the outputs for every pair of images."""
    backbone.pooled_only = False
    chunk_size = get_inference_batch_size(x.device, through_backbone=True)
    for segment in range(len(backbone.blocks) + 1):
        x = torch.cat([backbone(chunk, segment, segment + 1) for chunk in x.split(chunk_size)])
        if segment:
            yield torch.pdist(x.flatten(1).contiguous()).cpu().numpy()


@torch.no_grad()
def compute_block_similarities(first: Backbone, second: Backbone, images: Tensor) -> list[float]:
    """For each block, correlates the networks' pairwise distances on `images`, [N, 3, H, W]."""
    similarities = []
    distances = [_iter_distances(backbone.eval(), images) for backbone in (first, second)]
    with create_progress_bar("Comparing", len(first.blocks), "block") as bar:
        for pair in zip(*distances, strict=True):
            similarities.append(float(np.corrcoef(pair)[0, 1]))
            bar.update()
    return similarities


def compare_with_pretrained(inspector: RunInspector, count: int) -> list[float]:
    """Returns each block's similarity to the pretrained backbone, on `count` faces."""
    if hasattr(backbone := inspector.model.backbone, "forward_modalities"):
        raise UserError(
            f"The figure 'similarity' needs a one-stream backbone; got {type(backbone).__name__}."
        )
    samples = inspector.select_samples(count, "target", "validation", "train")
    images = inspector.stack_images(inspector.prepare_samples(samples, captions=False))
    config = inspector.saved.config
    torch.manual_seed(config["seed"])  # so that untrained blocks get the same initial weights
    pretrained = BACKBONES.build(config["model"]["backbone"]).to(images.device)
    return compute_block_similarities(backbone, pretrained, images)


def draw_similarity(request: FigureRequest) -> Figure:
    """Draws the similarity against the block, with a line for each run."""
    lines, styles = [], StyleCycle()
    for title, run in request.list_runs():
        inspector = RunInspector(run, request.overrides)
        similarities = compare_with_pretrained(inspector, request.sample_count or 32)
        blocks = np.arange(1, len(similarities) + 1)
        lines.append(Line(title, blocks, similarities, styles.get_style(title), has_markers=True))
    values = [np.asarray(line.y) for line in lines]
    low = 1 - 1.1 * max(0.01, 1 - np.nanmin(np.concatenate(values)))
    x_axis = make_linear_axis("Block", 1, max(map(len, values)), integer_ticks=True)
    y_axis = make_linear_axis("Similarity to pretrained", low, 1)
    return draw_charts(request, [Chart("", x_axis, y_axis, lines)])

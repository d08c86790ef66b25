"""A grid of test faces, with a row of maps for each model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fastk.data.dataset import PreparedSet
from fastk.errors import UserError
from fastk.reporting.figures.inspector import RunInspector
from fastk.reporting.figures.layout import FigureRequest, show_image, wrap_text
from fastk.structures import PIXEL_MAP

ScoredMaps = list[tuple[np.ndarray, float]]  # each crop's map [rows, columns], and its score


def _label_decision(axes: Any, is_accepted: bool, is_live: bool) -> None:
    decision = "live" if is_accepted else "spoof"
    if is_accepted == is_live:
        axes.set_xlabel(decision, weight=400)
    else:
        axes.set_xlabel(f"{decision} \N{BALLOT X}", weight=700)


def draw_face_maps(
    request: FigureRequest,
    compute_maps: Callable[[RunInspector, PreparedSet], ScoredMaps],
    **imshow_options: Any,
) -> Figure:
    """Draws the first run's test faces. Under them are each model's maps, over greyscale crops."""
    runs = request.list_runs("\n")
    inspector = RunInspector(runs[0][1], request.overrides)
    sample_count = request.sample_count or min(8, request.faces_per_row)
    samples = inspector.select_samples(sample_count, "target", "validation", "train")
    samples.sort(key=lambda sample: (not sample.live, sample.attack))
    prepared = inspector.prepare_samples(samples)
    samples = prepared.samples  # only those with a face
    row_height = (request.width - 0.35) / len(samples) + 0.15
    figure = request.create_figure(row_height * (len(runs) + 1))
    panels = figure.subplots(len(runs) + 1, len(samples), squeeze=False)
    panels[0, 0].set_ylabel("Input")
    for axes, sample, crop in zip(panels[0], samples, prepared.crops, strict=True):
        show_image(axes, crop.image)
        axes.set_title("live" if sample.live else sample.attack or "spoof")
    for row, (title, run) in enumerate(runs, 1):
        if row > 1:
            inspector = RunInspector(run, request.overrides)
            prepared = inspector.prepare_samples(samples)
        panels[row, 0].set_ylabel(wrap_text(title, row_height))
        panel_by_sample = dict(zip(samples, panels[row], strict=True))
        maps = compute_maps(inspector, prepared)
        for sample, crop, (values, score) in zip(
            prepared.samples, prepared.crops, maps, strict=True
        ):
            axes = panel_by_sample[sample]
            show_image(axes, (crop.image / 255).mean(axis=2, keepdims=True).repeat(3, axis=2))
            axes.imshow(values, "inferno", extent=axes.images[0].get_extent(), **imshow_options)
            _label_decision(axes, score >= inspector.saved.threshold, sample.live)
    return figure


def _compute_pixel_maps(inspector: RunInspector, prepared: PreparedSet) -> ScoredMaps:
    head = inspector.model.head
    if PIXEL_MAP not in getattr(head, "makes", ()):
        raise UserError(
            f"The figure 'map' needs a head that makes a '{PIXEL_MAP}', as those of cdcn and "
            f"deep_pixbis do; got {type(head).__name__}. Use the figure 'attention'."
        )
    maps: ScoredMaps = []
    for _, features in inspector.create_loader(prepared).forward():
        maps += zip(
            features.made[PIXEL_MAP][:, 0].cpu().numpy(), features.scores.tolist(), strict=True
        )
    return maps[: len(prepared.crops)]  # the last batch is padded


def draw_map(request: FigureRequest) -> Figure:
    """Draws the first run's test faces, and under them each head's map, from 0 (spoof) to 1."""
    return draw_face_maps(request, _compute_pixel_maps, vmin=0, vmax=1, interpolation="nearest")

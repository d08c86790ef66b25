"""The penultimate layer in two dimensions: CCPE's Figure 4, and Figure 7 of ViTAF's supplement."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE
from torch import Tensor

from fastk.batching.loader import BatchLoader
from fastk.reporting.charts import COLOURS
from fastk.reporting.figures.inspector import RunInspector
from fastk.reporting.figures.layout import FigureRequest, add_legend, wrap_text

MARKERS = {True: "o", False: "^"}  # by whether the sample is live
PALETTE = (*COLOURS[:-1], *colormaps["tab20b"](np.r_[0:20:4, 2:20:4, 1:20:2]))  # no black
LEGEND_STYLE: dict[str, Any] = {
    "color": "0.4",
    "linestyle": "",
    "markersize": 6,
    "markeredgewidth": 0,
}
OUTLINE_STYLE = {"color": "white", "markeredgecolor": "black", "markeredgewidth": 0.8}
BOUNDARY_STYLE: dict[str, Any] = {"color": "0.2", "linestyle": ":", "linewidth": 1.2}
Projection = Callable[[np.ndarray], np.ndarray]  # from [N, D] to [N, 2]


def extract_embeddings(loader: BatchLoader) -> np.ndarray:
    """Returns the input of the head's last layer, [N, D], or else the image features."""
    layer_inputs: list[Tensor] = []
    chunks = []
    with ExitStack() as hooks:
        for layer in loader.model.head.modules():
            if getattr(layer, "out_features", 0) == 2:
                hook = layer.register_forward_pre_hook(lambda _, args: layer_inputs.append(args[0]))
                hooks.enter_context(hook)
        for _, features in loader.forward():
            fallback = features.made.get("embedding", features.image)
            embeddings = layer_inputs[-1] if layer_inputs else fallback
            chunks.append(embeddings.float().cpu().numpy())
            layer_inputs.clear()
    return np.concatenate(chunks)[: loader.count]


def _draw_boundary(axes: Any, points: np.ndarray, live: np.ndarray) -> None:
    classifier = LogisticRegression(class_weight="balanced").fit(points, live)
    normal, centre = classifier.coef_[0], points.mean(axis=0)
    anchor = centre - normal * classifier.decision_function([centre])[0] / (normal @ normal)
    axes.autoscale(False)
    axes.axline(anchor, anchor + np.array([-normal[1], normal[0]]), **BOUNDARY_STYLE)


def _draw_panel(
    axes: Any,
    inspector: RunInspector,
    sample_count: int,
    project: Projection,
    colours: dict[str, Any],
    has_boundary: bool,
) -> None:
    """Draws one run's samples, three quarters from training. Adds new domains to `colours`."""
    training_samples = inspector.select_samples(sample_count - sample_count // 4, "train")
    test_samples = inspector.select_samples(sample_count // 4, "target", "validation")
    prepared = inspector.prepare_samples(training_samples + test_samples)
    points = project(extract_embeddings(inspector.create_loader(prepared)))
    training_set = set(training_samples)
    live = np.array([sample.live for sample in prepared.samples])
    domains = np.array([sample.domain or "data" for sample in prepared.samples])
    in_training = np.array([sample in training_set for sample in prepared.samples])
    marker_size = min(6 + 900 / len(live), 18)
    for is_training, domain, is_live in product((True, False), sorted({*domains}), MARKERS):
        colour = colours.setdefault(str(domain), PALETTE[len(colours) % len(PALETTE)])
        mask = (in_training == is_training) & (domains == domain) & (live == is_live)
        outline = {"edgecolors": "black", "linewidths": 0 if is_training else 0.6}
        axes.scatter(*points[mask].T, marker_size, marker=MARKERS[is_live], color=colour, **outline)
    if has_boundary:
        _draw_boundary(axes, points[in_training], live[in_training])


def _make_legend_handle(marker: str, **style: Any) -> Line2D:
    return Line2D([], [], marker=marker, **LEGEND_STYLE | style)


def _draw_embeddings(request: FigureRequest, project: Projection, has_boundary: bool) -> Figure:
    runs, sample_count = request.list_runs("\n"), request.sample_count or 1200
    figure, panels = request.create_panels(len(runs), 1.15 if len(runs) > 1 else 0.9)
    panel_width = request.width / panels[0].get_gridspec().ncols
    colours: dict[str, Any] = {}
    for axes, (title, run) in zip(panels, runs, strict=True):
        inspector = RunInspector(run, request.overrides)
        _draw_panel(axes, inspector, sample_count, project, colours, has_boundary)
        axes.set(title=wrap_text(title, panel_width), xticks=[], yticks=[])
    handles = {domain: _make_legend_handle("s", color=colour) for domain, colour in colours.items()}
    handles["live"] = _make_legend_handle(MARKERS[True])
    handles["spoof"] = _make_legend_handle(MARKERS[False])
    for _, run in runs:
        label = "target" if run.split == "target" else "held out"
        handles[label] = _make_legend_handle("o", **OUTLINE_STYLE)
    if has_boundary:
        handles["boundary"] = Line2D([], [], **BOUNDARY_STYLE)
    add_legend(figure, handles)
    return figure


def draw_umap(request: FigureRequest) -> Figure:
    """Draws a UMAP projection, with a linear boundary fitted to the training samples in 2D."""
    from umap import UMAP  # the import takes seconds

    def project_features(features: np.ndarray) -> np.ndarray:
        neighbour_count = min(15, len(features) - 1)
        deterministic = {"random_state": 0, "n_jobs": 1, "compatibility_layout": True}
        return UMAP(neighbour_count, min_dist=0.5, **deterministic).fit_transform(features)

    return _draw_embeddings(request, project_features, has_boundary=True)


def draw_tsne(request: FigureRequest) -> Figure:
    """Draws a t-SNE projection."""

    def project_features(features: np.ndarray) -> np.ndarray:
        return TSNE(perplexity=min(30, len(features) / 4), random_state=0).fit_transform(features)

    return _draw_embeddings(request, project_features, has_boundary=False)

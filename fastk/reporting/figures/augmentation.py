"""A training batch after augmentation."""

import math

import numpy as np
from matplotlib.figure import Figure
from mmengine.config import Config

from fastk.batching.feature_cache import FeatureCache
from fastk.common.randomness import fork_rng
from fastk.engine.experiment import Experiment
from fastk.engine.steps.training_data import TrainingData
from fastk.reporting.figures.inspector import select_balanced
from fastk.reporting.figures.layout import show_image

COLUMN_COUNT, MAX_DEFAULT_COUNT = 8, 32


def draw_augment(config: Config, sample_count: int | None) -> Figure:
    """Draws training crops, each above its views, with every input. The default is one batch."""
    experiment = Experiment(config.to_dict(), pretrained=False)
    if not sample_count:
        batch_size = experiment.stages[0].get_batch_size(len(experiment.domains))
        sample_count = min(batch_size, MAX_DEFAULT_COUNT)
    samples = select_balanced(experiment.partition.splits["train"], sample_count)
    prepared = experiment.prepare_splits({"train": samples}, captions=False)["train"]
    cache = FeatureCache(experiment.model, stored=False)
    data = TrainingData(prepared, cache, experiment.views, experiment.domains)
    crop_indices = np.unique(prepared.sample_indices, return_index=True)[1][None]  # [1, samples]
    with fork_rng(config.seed):
        batch = data.create_reader(crop_indices, np.zeros_like(crop_indices))(0)
    input_names = [*batch.inputs]
    view_names = ["crop", *config.augment.pipelines]
    row_names = [
        view if len(input_names) == 1 else f"{view}\n{name}"
        for view in view_names
        for name in input_names
    ]
    block_count = math.ceil(crop_indices.size / COLUMN_COUNT)
    row_count = block_count * len(row_names)
    figure = Figure((1.1 * COLUMN_COUNT + 0.3, 1.25 * row_count), layout="constrained")
    panels = figure.subplots(row_count, COLUMN_COUNT).reshape(block_count, -1, COLUMN_COUNT)
    for axes in panels.flat:
        axes.set_visible(False)
    for index, crop_index in enumerate(crop_indices[0]):
        crop = prepared.crops[crop_index]
        images = crop.load_with_planes(input_names[1:])
        images += [
            x[view, index].clamp(0, 1).movedim(0, -1).cpu().numpy()
            for view in range(len(batch.images))
            for x in batch.inputs.values()
        ]
        labels = [data.labels[crop_index], *batch.require("view_labels")[:, index]]
        block, column = divmod(index, COLUMN_COUNT)
        for row, axes in enumerate(panels[block, :, column]):
            view, input_index = divmod(row, len(input_names))
            title = "live" if labels[view] else "spoof"
            if input_index:
                title = "" if input_names[input_index] in crop.planes else "absent"
            show_image(axes, np.broadcast_to(images[row], images[0].shape))
            axes.set(visible=True, title=title)
            axes.set_ylabel("" if column else row_names[row])
    return figure

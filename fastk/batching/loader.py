"""Assembles face crops, captions and cached features into a model's batches."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import ceil

import numpy as np
import torch
from torch import Tensor

from fastk.batching.device_buffer import DeviceBuffer
from fastk.batching.feature_cache import FeatureCache
from fastk.common.device import enable_mixed_precision, get_inference_batch_size
from fastk.data.views import Views, to_float
from fastk.models.joint_encoding import encode_crops_jointly
from fastk.runtime.common.progress import create_progress_bar
from fastk.runtime.faces.inputs import Crop
from fastk.structures import Batch, Features


class BatchLoader:
    """Serves uint8 crops, or the cached output of the backbone's frozen prefix if views are fixed.

    Args:
        crops: N face crops.
        captions: One caption per crop, or None if the model reads none.
        cache: The feature cache of the model to serve.
        views: The augmentation pipelines; for training only.
        targets: Each crop's (label, attack), [N, 2]; for training only. Without it the loader has
            no labels, so scores cannot depend on them.
    """

    def __init__(
        self,
        crops: Sequence[Crop],
        captions: Sequence[str] | None,
        cache: FeatureCache,
        views: Views | None = None,
        targets: np.ndarray | None = None,
    ) -> None:
        self.count = len(crops)
        self.cache = cache
        self.model = cache.model
        self.device = cache.device
        views = views or Views({"plain": []})
        is_training = targets is not None
        self._plane_names = self.model.training_planes if is_training else self.model.modalities[1:]
        self._present: DeviceBuffer | None = None
        if cache.depth and views.fixed_views:
            self.depth = cache.depth
            self.fixed_views = views.fixed_views
            row_count = self.count * self.fixed_views
            load_row = cache.cache_images(crops, views, targets)
            self.images = DeviceBuffer(load_row, row_count, self.device)
            if views.relabels:
                load_target = partial(load_row, name="target")
                self.targets = DeviceBuffer(load_target, row_count, self.device)
        else:
            self.depth = 0
            self.fixed_views = 1
            self.images = self._create_buffer(lambda row: self._load_pixels(crops[row]))
        if names := self._plane_names:
            present = np.array([[name in crop.planes for name in names] for crop in crops])
            self._present = self._create_buffer(lambda row: present[row])
        self._branches = {
            name: self._create_buffer(cache.cache_branch(name, crops))
            for name in self.model.branches
        }
        self._caption_tokens: DeviceBuffer | None = None
        self._text_features: dict[str, DeviceBuffer] = {}
        if captions:
            tokens = self.model.text_encoder.tokenize(captions).numpy()
            feature_loaders = cache.cache_captions(tokens)
            self._caption_tokens = self._create_buffer(lambda row: tokens[row])
            for name, load_feature in feature_loaders.items():
                self._text_features[name] = self._create_buffer(load_feature)

    def _load_pixels(self, crop: Crop) -> np.ndarray:
        """Returns the image [H, W, 3]; or with planes, the bytes of it and of each in sequence."""
        if not self._plane_names:
            return crop.image
        return np.concatenate(crop.load_with_planes(self._plane_names), axis=None)

    def _split_planes(self, pixels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Maps rows of `_load_pixels` to uint8 [B, H, W, 3], and floats [1, B, 1, H, W] by name."""
        size = self.model.backbone.input_size
        channels = pixels.unflatten(1, (-1, size, size))
        planes = {
            name: channels[None, :, index, None] / 255
            for index, name in enumerate(self._plane_names, start=3)
        }
        return channels[:, :3].view(-1, size, size, 3), planes

    def _create_buffer(self, load_row: Callable[[int], np.ndarray]) -> DeviceBuffer:
        """Returns a buffer with one row per crop."""
        return DeviceBuffer(load_row, self.count, self.device)

    def create_reader(
        self, rows: np.ndarray, views: np.ndarray | int = 0
    ) -> Callable[[int], Batch]:
        """Returns a function from a batch index to that batch, without labels.

        Args:
            rows: Crop indices [batch_count, batch_size].
            views: The index of each crop's fixed view, broadcastable to the shape of `rows`.
        """
        read_images = self.images.create_reader(rows * self.fixed_views + views)
        read_tokens = self._caption_tokens.create_reader(rows) if self._caption_tokens else None
        read_present = self._present.create_reader(rows) if self._present else None
        text_readers = {
            name: buffer.create_reader(rows) for name, buffer in self._text_features.items()
        }
        branch_readers = {
            name: buffer.create_reader(rows) for name, buffer in self._branches.items()
        }

        def read_batch(batch_index: int) -> Batch:
            images = read_images(batch_index)
            planes: dict[str, Tensor] = {}
            present = {}
            if read_present:
                images, planes = self._split_planes(images)
                present = dict(zip(planes, read_present(batch_index).unbind(1), strict=True))
            # Cached features are [B, pipelines, ...], and crops are uint8 [B, H, W, 3].
            images = images.transpose(0, 1) if self.depth else to_float(images)[None]
            text = {name: read(batch_index) for name, read in text_readers.items()}
            tokens = read_tokens(batch_index) if read_tokens else None
            branches = {}
            for name, read in branch_readers.items():
                branch_input = read(batch_index)
                is_image = branch_input.ndim == 4
                branches[name] = to_float(branch_input) if is_image else branch_input
            return Batch(
                images,
                self.depth,
                tokens,
                text,
                self.cache.constant_text,
                branches,
                planes=planes,
                present=present,
            )

        return read_batch

    @torch.no_grad()
    def forward(self, rank: int = 0, world_size: int = 1) -> Iterator[tuple[np.ndarray, Features]]:
        """Runs the model in eval mode on the batches of process `rank` of `world_size`.

        Yields:
            The crop indices [B] and the model's output. The last batch is padded by repeating the
            last crop.
        """
        runs_backbone = self.depth < len(self.model.backbone.segments)
        batch_size = get_inference_batch_size(self.device, runs_backbone)
        needs_fixed_shape = self.device.type == "cuda" and self.cache.stored  # may be compiled
        if not needs_fixed_shape:
            batch_count = ceil(self.count / batch_size)
            batch_size = ceil(self.count / batch_count)  # minimises the padding
        padded_count = batch_size * ceil(self.count / batch_size)
        rows = np.arange(padded_count).clip(max=self.count - 1)
        batch_rows = rows.reshape(-1, batch_size)[rank::world_size]
        read_batch = self.create_reader(batch_rows)
        self.model.eval()
        with create_progress_bar("Scoring", batch_rows.size, "crop", delay=10) as progress_bar:
            for batch_index, crop_indices in enumerate(batch_rows):
                with enable_mixed_precision(self.device):
                    batch = read_batch(batch_index)
                    if not self.cache.stored:  # otherwise a frozen branch is already encoded
                        batch = encode_crops_jointly(self.model, batch)
                    features = self.model(batch)
                yield crop_indices, features
                progress_bar.update(batch_size)

    def compute_scores(self, rank: int = 0, world_size: int = 1) -> Tensor:
        """Returns the scores [N]. Crops that are not assigned to process `rank` have score 0."""
        scores = torch.zeros(self.count, device=self.device)
        for crop_indices, features in self.forward(rank, world_size):
            start = crop_indices[0]
            stop = crop_indices[-1] + 1
            scores[start:stop] = features.scores[: stop - start]
        return scores

    def encode_crops(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the pooled features [N, width] and the scores [N] of all crops."""
        pooled = []
        scores = []
        for _, features in self.forward():
            pooled.append(features.image.cpu())
            scores.append(features.scores.cpu())
        return np.concatenate(pooled)[: self.count], np.concatenate(scores)[: self.count]

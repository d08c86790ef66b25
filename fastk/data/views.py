"""The `augment` config: the augmented views of an image in a training step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from fastk.common.randomness import fork_rng
from fastk.data.synthetic import generate_probe_images
from fastk.errors import UserError
from fastk.registry import AUGMENTATIONS
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.modalities import MODALITIES, PLANES
from fastk.structures import Batch

PROBE_DRAWS = 16
# By an augmentation's `acts_on`, the planes that it changes with the colour image.
PLANES_BY_SCOPE: dict[object, Sequence[str]] = {"colour": (), "sensors": MODALITIES, "all": PLANES}


def to_float(pixels: Tensor) -> Tensor:
    """From uint8 crops [..., H, W, 3] to images [..., 3, H, W] in 0..1."""
    return rearrange(pixels, "... h w c -> ... c h w").contiguous() / 255


def _apply_pipeline(
    pipeline: nn.Sequential, images: Tensor, targets: Tensor, planes: dict[str, Tensor]
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    for augmentation in pipeline:
        # The planes become channels of the image, so that one random draw moves them all.
        names = [name for name in planes if name in PLANES_BY_SCOPE[augmentation.acts_on]]
        if names:
            images = torch.cat([images, *(planes[name] for name in names)], dim=1)
        if getattr(augmentation, "relabels", False):
            images, *new_targets = augmentation(images, *targets.clone().unbind(-1))
            targets = torch.stack(new_targets, dim=-1)
        else:
            images = augmentation(images)
        if names:
            images, *channels = images.split([3] + [1] * len(names), dim=1)
            planes = planes | dict(zip(names, channels, strict=True))
    return images, targets, planes


class Views:
    """Makes one view of every image with each augmentation pipeline.

    Args:
        pipelines: By name, lists of configs of `AUGMENTATIONS`.
        fixed_views: With None, views are drawn again at every step. With k, each step picks one
            of k fixed versions of each image: the crop itself, or one of k - 1 draws. A frozen
            backbone's output can then be cached.
    """

    def __init__(
        self, pipelines: Mapping[str, Sequence[Mapping[str, Any]]], fixed_views: int | None = None
    ) -> None:
        if not pipelines:
            raise UserError(
                f"augment needs a pipeline, even an empty one; augment.pipelines={pipelines!r}."
            )
        if fixed_views is not None and not (isinstance(fixed_views, int) and fixed_views > 0):
            raise UserError(
                f"augment needs fixed_views >= 1, or None; augment.fixed_views={fixed_views!r}."
            )
        self.pipelines = [
            nn.Sequential(*map(AUGMENTATIONS.build, configs or ()))
            for configs in pipelines.values()
        ]
        self.fixed_views = fixed_views if any(map(len, self.pipelines)) else 1
        self.relabels = any(
            getattr(augmentation, "relabels", False)
            for pipeline in self.pipelines
            for augmentation in pipeline
        )

    def __call__(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Maps images [B, 3, H, W] and (label, attack) pairs [B, 2] to [views, B, ...] of each."""
        batch, view_targets = self.augment_batch(Batch(images[None]), targets)
        return batch.images, view_targets

    def augment_batch(self, batch: Batch, targets: Tensor) -> tuple[Batch, Tensor]:
        """As a call, for the images and the planes of a `batch` that has one view."""
        planes = {name: plane[0] for name, plane in batch.planes.items()}
        outputs = [
            _apply_pipeline(pipeline, batch.images[0], targets, planes)
            for pipeline in self.pipelines
        ]
        views, view_targets, view_planes = zip(*outputs, strict=True)
        planes = {
            name: torch.stack([view[name] for view in view_planes]) * mask[:, None, None, None]
            for name, mask in batch.present.items()
        }
        return replace(batch, images=torch.stack(views), planes=planes), torch.stack(view_targets)

    def check_planes(self, plane_names: Sequence[str]) -> None:
        """Raises if an augmentation could move the colour image without `plane_names`."""
        for augmentation in chain.from_iterable(self.pipelines) if plane_names else ():
            if getattr(augmentation, "acts_on", None) not in PLANES_BY_SCOPE:
                raise UserError(
                    f"The model reads {plane_names[0]}, so {type(augmentation).__name__} needs the "
                    "attribute acts_on: 'all' if it moves pixels, 'sensors' if it hides them, or "
                    "'colour'."
                )

    def draw_fixed_view(
        self, crop: np.ndarray, view: int, target: Sequence[int] = (1, 0)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Applies each pipeline with a seed that depends only on `crop` and `view`.

        Args:
            crop: A uint8 image [H, W, 3].
            view: The index of the fixed view. View 0 is not augmented.
            target: The crop's (label, attack).

        Returns:
            uint8 images [pipeline count, H, W, 3] and targets [pipeline count, 2].
        """
        if view == 0:
            return np.stack([crop] * len(self.pipelines)), np.array([target] * len(self.pipelines))
        with fork_rng(int(hash_values(crop, view)[:15], 16)):
            images, targets = self(to_float(torch.tensor(crop[None])), torch.tensor([target]))
        pixels = rearrange(images * 255, "v 1 c h w -> v h w c").round().byte()
        return pixels.numpy(), targets[:, 0].numpy()

    def augment_probe_images(self, size: int) -> np.ndarray:
        """Augments fixed images, for a cache key. Averaging hides rounding in single pixels."""
        probe = to_float(torch.from_numpy(generate_probe_images(size)))
        probes = probe.repeat(PROBE_DRAWS, 1, 1, 1)
        labels = torch.arange(PROBE_DRAWS) % 2
        with fork_rng(0):
            images, targets = self(probes, torch.stack([labels, 1 - labels], 1))
        return np.r_[F.adaptive_avg_pool2d(images.flatten(0, 1), 8).ravel(), targets.ravel()]

"""Encodes a face's main crop and its other crops in one pass, if they share the backbone.

With few faces, a pass is limited by reading the weights. An export is also traced faster.
"""

from dataclasses import replace

import torch

from fastk.models.fas_model import FASModel
from fastk.structures import Batch


def encode_crops_jointly(model: FASModel, batch: Batch) -> Batch:
    """Returns `batch` with those crops replaced by their features. `model` is in eval mode."""
    backbone = model.backbone
    names = [name for name, branch in model.branches.items() if branch.backbone is backbone]
    needs_images = model.output_blocks or model.adapters or len(model.modalities) > 1
    if not names or needs_images or batch.depth:
        return batch
    crops = [batch.images[0], *(batch.branches[name] for name in names)]
    main, *others = backbone(torch.cat(crops)).unflatten(0, (len(crops), -1)).unbind()
    branches = batch.branches | dict(zip(names, others, strict=True))
    return replace(batch, images=main[None], depth=len(backbone.segments), branches=branches)

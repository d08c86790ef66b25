"""Scores face crops with a torch model."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from more_itertools import sliced

from fastk.batching.feature_cache import FeatureCache
from fastk.batching.loader import BatchLoader
from fastk.common.device import enable_mixed_precision, get_inference_batch_size
from fastk.common.onednn import enable_onednn
from fastk.models.fas_model import FASModel
from fastk.models.texture_term import TextureTerm
from fastk.runtime.faces.inputs import MAIN_INPUT, Crop

MAX_SMALL_BATCH_SIZE = 2


class TorchScorer:
    """Scores crops with a torch model. With `cache`, its frozen outputs are stored and reused."""

    def __init__(self, model: FASModel, cache: bool) -> None:
        self._feature_cache = FeatureCache(model, stored=cache)
        self.input_sizes = dict.fromkeys(
            (MAIN_INPUT, *model.modalities[1:]), model.backbone.input_size
        )
        self.input_sizes |= {name: spec.size for name, spec in model.branch_inputs.items()}
        self.batch_size = get_inference_batch_size(
            self._feature_cache.device, through_backbone=True
        )

    def __call__(self, crops: Sequence[Crop], captions: Sequence[str] | None) -> np.ndarray:
        cache = self._feature_cache
        is_small_batch = len(crops) <= MAX_SMALL_BATCH_SIZE and not cache.stored
        with enable_onednn(cache.device, "AVX2") if is_small_batch else nullcontext():
            return BatchLoader(crops, captions, cache).compute_scores().cpu().numpy()


class TextureScorer:
    """Returns the texture term of each crop, [crops]. `term` is on `device`."""

    def __init__(self, term: TextureTerm, device: torch.device) -> None:
        self.term, self._device = term, device

    def _score_batch(self, crops: Sequence[Crop]) -> np.ndarray:
        arrays = ([crop.load_input(name) for crop in crops] for name in self.term.input_names)
        inputs = (torch.from_numpy(np.stack(images)).to(self._device) for images in arrays)
        with torch.no_grad(), enable_mixed_precision(self._device):
            return self.term(*inputs).float().cpu().numpy()

    def __call__(self, crops: Sequence[Crop]) -> np.ndarray:
        batch_size = get_inference_batch_size(self._device, through_backbone=True)
        return np.concatenate([*map(self._score_batch, sliced(crops, batch_size))])

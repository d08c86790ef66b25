"""Cached features equal computed ones, and are computed only once."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastk.batching.feature_cache import FeatureCache
from fastk.registry import PROMPT_GENERATORS
from fastk.structures import Batch, Prompt
from support.training import FROZEN_CCPE_CONFIG, build_loader, build_tiny_runner


@PROMPT_GENERATORS.register_module()
class ConstantPrompt(nn.Module):
    reads = ()

    def __init__(self, text_encoder):
        super().__init__()
        self.register_buffer("tokens", text_encoder.tokenize(["a spoof", "a live face"]))

    def forward(self, features, batch):
        return Prompt(self.tokens)


@pytest.mark.parametrize(
    "trainable", [["head"], ["backbone.blocks.2"], ["text_encoder"], ["backbone"]]
)
def test_cached_features_match_computed_after_weight_change(captures, trainable):
    runner = build_tiny_runner(
        captures, "run", {"model.prompts.classes": dict(type="ConstantPrompt")}
    )
    model = runner.model
    prepared = runner.data["target"]
    model.set_trainable(trainable)
    pixels = np.stack([crop.image for crop in prepared.crops])
    images = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    uncached_batch = Batch(images[None], captions=model.text_encoder.tokenize(prepared.captions))
    for _ in range(2):
        loader = build_loader(prepared, FeatureCache(model))
        cached_batch = loader.create_reader(np.arange(len(images))[None])(0)
        assert bool(cached_batch.depth) == (trainable != ["backbone"])
        assert set(cached_batch.text | cached_batch.constant_text) == (
            set() if trainable == ["text_encoder"] else {"inherent", "classes"}
        )
        actual = model.eval()(cached_batch)
        expected = model(uncached_batch)
        assert_close((actual.logits, actual.text), (expected.logits, expected.text))
        for parameter in (model.backbone.stem.positions, model.text_encoder.projection):
            parameter.data += torch.randn_like(parameter)


def test_frozen_encoders_run_once_per_input(captures):
    def count_encoded_inputs(run_name):
        """Returns the number of images encoded, and of encodings per distinct caption."""
        overrides = {"augment.fixed_views": 1}
        runner = build_tiny_runner(captures, run_name, overrides, FROZEN_CCPE_CONFIG)
        image_counts = []
        text_counts = []
        runner.model.backbone.stem.register_forward_hook(
            lambda _, __, output: image_counts.append(len(output))
        )
        runner.model.prompts["inherent"].register_forward_hook(
            lambda _, __, prompt: text_counts.append(len(prompt.tokens))
        )
        runner.train()
        captions = {caption for split in runner.data.values() for caption in split.captions}
        # Each encoder also runs on one probe input, to compute its cache key.
        return sum(image_counts) - 1, (sum(text_counts) - 1) / len(captions)

    assert count_encoded_inputs("first") == (48, 1)
    assert count_encoded_inputs("second") == (0, 0)

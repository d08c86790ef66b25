"""FASModel's encoders, freezing, adapters and configuration errors."""

import open_clip
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from torchvision.transforms import Normalize

from fastk.errors import UserError
from fastk.models.backbones import OpenClipViT
from fastk.models.clip import load_clip
from fastk.registry import ADAPTERS
from fastk.structures import Prompt
from support.training import TINY_CLIP, build_tiny_batch, build_tiny_model

CLIP_NAME = "ViT-B-16-quickgelu"
SENTENCES = ["a face", "", "a man holds up a phone! it shows a face!", "word " * 100]


@ADAPTERS.register_module()
class ScaleAdapter(nn.Module):
    def __init__(self, backbone, block):
        super().__init__()
        self.block_indices = (block,)
        self.scale = nn.Parameter(torch.tensor(2.0))
        backbone.attach(self, block)

    def forward(self, x):
        return x * self.scale + x.square()

    def loss(self):
        return self.scale.square()


@pytest.fixture(scope="module")
def clip_models(tmp_path_factory):
    """open_clip's model, and fastk's backbone from the same weights file."""
    torch.manual_seed(0)
    reference = open_clip.CLIP(**TINY_CLIP, quick_gelu=True).eval()
    for parameter in reference.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    file = tmp_path_factory.mktemp("clip") / "weights.safetensors"
    save_file(reference.state_dict(), file)
    return reference, OpenClipViT(CLIP_NAME, str(file), TINY_CLIP).eval()


@pytest.mark.parametrize("pooled_only", [False, True])
def test_image_encoder_and_gradients_match_open_clip(clip_models, pooled_only):
    reference, backbone = clip_models
    backbone.pooled_only = pooled_only
    images = torch.rand(3, 3, 32, 32, requires_grad=True)
    normalize = Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    actual = backbone(images)
    expected = reference.encode_image(normalize(images))
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(output.sin().sum(), images) for output in (actual, expected))
    )
    assert backbone(images, stop=4).shape[1] == (1 if pooled_only else 17)
    for depth in range(6):
        assert_close(backbone(backbone(images, stop=depth), start=depth), expected)


@pytest.mark.parametrize(("count", "length"), [(1, 4), (3, 14), (4, 77)])
def test_text_encoder_trims_padding_and_matches_open_clip(clip_models, count, length):
    reference, backbone = clip_models
    encoder = backbone.create_text_encoder()
    tokens = encoder.tokenize(SENTENCES[:count])
    assert tokens.shape == (count, length)
    assert_close(
        encoder(Prompt(tokens)), reference.encode_text(open_clip.tokenize(SENTENCES[:count]))
    )


def test_per_image_context_broadcasts_over_classes(clip_models):
    reference, backbone = clip_models
    encoder = backbone.create_text_encoder()
    prefixes, classes = ["a photo", "one picture", "the image"], ["live", "printed face"]
    context = encoder.token_embedding(encoder.tokenize(prefixes)[:, None, 1:3])
    actual = encoder(Prompt(encoder.tokenize([f"x x {name}" for name in classes]), context))
    sentences = [f"{prefix} {name}" for prefix in prefixes for name in classes]
    assert_close(actual, reference.encode_text(open_clip.tokenize(sentences)).reshape(3, 2, -1))


def test_all_views_are_encoded_and_first_is_classified():
    model = build_tiny_model().eval()
    batch = build_tiny_batch(model, views=2)
    features = model(batch)
    assert_close(features.views[1], model.backbone(batch.images[1]))
    assert_close(features.image, model.backbone(batch.images[0]))


def test_frozen_components_stay_in_eval_mode():
    model = build_tiny_model()
    model.set_trainable(["head", "backbone.blocks.2"])
    model.train()
    assert not any(module.training for module in model.prompts["learnable"].modules())
    assert [block.training for block in model.backbone.blocks] == [False, False, True]
    model.set_trainable(["prompts"])
    assert all(module.training for module in model.prompts["learnable"].modules())


@pytest.mark.parametrize(
    ("trainable", "overrides", "depth"),
    [
        (["backbone"], {}, 0),
        (["backbone.blocks.[12]"], {}, 2),
        (["head"], {}, 5),
        (["head"], {"model.prompts.learnable.attend_to": "tokens"}, 4),
        (["head"], {"model.adapters.scale": dict(type="ScaleAdapter", block=1)}, 2),
    ],
)
def test_frozen_depth_stops_at_trainable_or_adapted_segment(trainable, overrides, depth):
    model = build_tiny_model(overrides)
    model.set_trainable(trainable)
    assert model.get_frozen_depth() == depth


def test_last_block_adapter_runs_and_adds_loss():
    plain = build_tiny_model().eval()
    adapted = build_tiny_model({"model.adapters.scale": dict(type="ScaleAdapter", block=2)}).eval()
    batch = build_tiny_batch(plain)
    x = plain.backbone(batch.images[0], stop=4)
    features = adapted(batch)
    assert_close(features.image, plain.backbone.pool(2 * x + x.square()))
    assert adapted.loss(features, batch)["scale"] == 4


def test_invalid_model_config_raises():
    with pytest.raises(UserError, match="CGM reads 'inherent'"):
        build_tiny_model({"model.prompts.inherent": None})
    with pytest.raises(UserError, match="Did you mean 'backbone'"):
        build_tiny_model().set_trainable(["backbon"])
    with pytest.raises(UserError, match="use 'ViT-B-16-quickgelu'"):
        load_clip("ViT-B-16", "openai")


def test_mismatched_clip_weights_raise(tmp_path):
    save_file({"visual.proj": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match="Missing key"):
        load_clip(CLIP_NAME, str(tmp_path / "other.safetensors"), TINY_CLIP)

"""A detector that needs no training: the sum of a CLIP scene score and a MiniFASNet texture score.

The two fail on different attacks. CLIP detects hands, bezels and the edges of paper.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.models.heads.standardised import StandardisedHead
from fastk.registry import FUSION_HEADS
from fastk.structures import Features

# The face's side over the frame's. A phone selfie is under the first, a face crop over the second.
SELFIE_CLOSENESS, CROP_CLOSENESS = 0.8, 0.9


@FUSION_HEADS.register_module()
class SceneTextureHead(nn.Module):
    """The score is `scene * s + texture * t - grid * g + offset`. Gives logits [B, 2].

    s is 100 times the difference between a crop's cosines with the mean live and the mean spoof
    sentence, averaged over the crops. A crop's embedding is the last `text_width` values of its
    feature. t is the logit of the MiniFASNets' mean live probability. g is how far the
    peak of a `ScreenGridDetector` exceeds `grid_floor`, up to `grid_floor` itself.

    Args:
        scenes: The names of branches that give CLIP's embedding, in addition to the backbone.
        textures: The names of branches that give MiniFASNet's three logits.
        prompt: The name of a prompt with sentences for each class.
        grids: The names of branches that give such a peak.
    """

    per_class = True
    pretrained = True

    def __init__(
        self,
        text_width: int,
        scene: float,
        texture: float,
        offset: float,
        scenes: Sequence[str] = (),
        textures: Sequence[str] = ("near", "far"),
        prompt: str = "classes",
        grids: Sequence[str] = (),
        grid: float = 4.0,
        grid_floor: float = 5.0,
    ) -> None:
        super().__init__()
        self.reads = (prompt, *scenes, *textures, *grids)
        self.text_width = text_width
        self.prompt = prompt
        self.scenes = scenes
        self.textures = textures
        self.compares_with_text = ("image", *scenes)
        self.scene = scene
        self.texture = texture
        self.offset = offset
        self.grids = grids
        self.grid = grid
        self.grid_floor = grid_floor

    def _compute_scene_score(self, features: Features) -> Tensor:
        sentences = F.normalize(features.text[self.prompt], dim=-1)  # [2, sentences, text_width]
        spoof_text, live_text = F.normalize(sentences.mean(dim=-2), dim=-1)
        crops = torch.stack([features.image, *(features.branches[name] for name in self.scenes)])
        image = F.normalize(crops[..., -self.text_width :], dim=-1).mean(dim=0)
        return 100 * image @ (live_text - spoof_text)

    def _compute_texture_score(self, branches: Mapping[str, Tensor]) -> Tensor:
        log_probabilities = torch.stack(
            [branches[name].log_softmax(dim=1) for name in self.textures]
        )  # [branches, B, 3]; class 1 is live
        spoof = torch.cat([log_probabilities[..., 0], log_probabilities[..., 2]]).logsumexp(dim=0)
        return log_probabilities[..., 1].logsumexp(dim=0) - spoof

    def compute_texture_term(self, branches: Mapping[str, Tensor]) -> Tensor:
        """Returns the score without `scene * s`, [B], from the branches' features by name."""
        score = self.texture * self._compute_texture_score(branches) + self.offset
        for name in self.grids:
            excess = branches[name][:, 0] - self.grid_floor
            score = score - self.grid * excess.clamp(0.0, float(self.grid_floor))
        return score

    def forward(self, features: Features) -> Tensor:
        score = self.scene * self._compute_scene_score(features)
        score = score + self.compute_texture_term(features.branches)
        return torch.stack([-score / 2, score / 2], dim=1)


def has_pretrained_prior(head: nn.Module) -> bool:
    """Returns whether `head` is a `SceneTextureHead`, or adds to the score of one."""
    return any(isinstance(module, SceneTextureHead) for module in head.modules())


@FUSION_HEADS.register_module()
class HeadWithPrior(StandardisedHead):
    """A `StandardisedHead`, whose score is added to that of a head that needs no training.

    Args:
        prior: That head's config.
        bound: tanh bounds the prior's score to [-bound, bound].
        closeness: The name of a `ClosenessInput` branch. The prior reads the scene, so a trained
            head then drops it for a tight crop, which has none.
    """

    def __init__(
        self,
        width: int,
        text_width: int,
        prior: Mapping[str, Any],
        bound: float = 4.0,
        closeness: str | None = None,
    ) -> None:
        super().__init__(width)
        self.prior = FUSION_HEADS.build(prior, width=width, text_width=text_width)
        self.reads = ("image", *self.prior.reads, *filter(None, [closeness]))
        self.closeness = closeness
        self.bound = bound
        self.per_class = getattr(self.prior, "per_class", False)
        self.compares_with_text = getattr(self.prior, "compares_with_text", ())

    def forward(self, features: Features) -> Tensor:
        logit_bound = self.bound / 2  # the score is the difference of two logits
        logits = super().forward(features)
        prior_logits = logit_bound * torch.tanh(self.prior(features) / logit_bound)
        if self.closeness:
            excess = features.branches[self.closeness] - SELFIE_CLOSENESS
            tightness = (excess / (CROP_CLOSENESS - SELFIE_CLOSENESS)).clamp(0, 1)
            prior_logits = prior_logits * (1 - tightness * (self.seen > 0))
        return logits + prior_logits

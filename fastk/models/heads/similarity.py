"""CLIP's classifier: the cosine between an image and each class's text."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.models.text_encoder import TextEncoder
from fastk.registry import FUSION_HEADS
from fastk.structures import Features


@FUSION_HEADS.register_module()
class SimilarityHead(nn.Module):
    """Gives logits [B, 2]: the scaled cosine of the image feature [B, D] with each class's text.

    A class's sentences are averaged, then normalised. The initial scale is CLIP's.

    Args:
        prompt: The name of a prompt that is made for each class.
        projection: Adds a trainable linear map from the image feature to the text encoder's
            space. A backbone that was not trained with that text encoder needs it.
    """

    per_class = True

    def __init__(
        self,
        width: int,
        text_encoder: TextEncoder,
        prompt: str = "classes",
        projection: bool = False,
    ) -> None:
        super().__init__()
        if width != text_encoder.width and not projection:
            raise UserError(
                f"SimilarityHead compares images and text in one space, but the backbone's width "
                f"is {width} and the text encoder's is {text_encoder.width}. "
                "Set model.head.projection=True, and train the head."
            )
        self.reads = (prompt,)
        self.pretrained = not projection
        self.compares_with_text = () if projection else ("image",)
        self.projection = (
            nn.Linear(width, text_encoder.width, bias=False) if projection else nn.Identity()
        )
        self.log_scale = nn.Parameter(torch.tensor(text_encoder.log_scale))

    def forward(self, features: Features) -> Tensor:
        classes = features.text[self.reads[0]].mean(dim=-2)  # [2, D], or [B, 2, D]
        image = F.normalize(self.projection(features.image), dim=-1)[:, None]
        return self.log_scale.exp() * (image * F.normalize(classes, dim=-1)).sum(dim=-1)

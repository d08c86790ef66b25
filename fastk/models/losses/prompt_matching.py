"""CFPL's prompt-text matching (Liu et al., 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.models.text_encoder import TextEncoder
from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class PromptMatchingLoss(nn.Module):
    """Classifies whether the "queries" [B, Q, W] match the mean embedding of a class's sentence.

    Each image gives three pairs: its queries with its class's sentence (positive), its queries with
    the other class's sentence, and its sentence with the queries of an image of the other class.
    That image is sampled in proportion to the softmax of its similarity to the sentence.

    Args:
        spoof: The sentence for a spoof.
        live: The sentence for a live face.
        temperature: Divides the similarity, which is the sum of the queries' cosines.
        weight: Multiplies the loss.
    """

    reads = ("queries",)
    tokens: Tensor

    def __init__(
        self,
        text_encoder: TextEncoder,
        spoof: str = "a photo of a fake face.",
        live: str = "a photo of a real face.",
        temperature: float = 0.07,
        weight: float = 1.0,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        self.weight = weight
        self._encoder = (text_encoder,)
        tokens = text_encoder.tokenize([spoof, live])
        self.register_buffer("tokens", text_encoder.pad_tokens(tokens), persistent=False)
        self.classifier = nn.Linear(2 * text_encoder.token_width, 2)

    def forward(self, features: Features, batch: Batch) -> Tensor:
        labels = batch.require("labels")
        queries = features.made["queries"].float()
        sentences = self._encoder[0].token_embedding(self.tokens).mean(dim=1)
        matching_text = sentences[labels]
        is_other_class = labels[:, None] != labels
        cosines = F.cosine_similarity(matching_text[:, None, None], queries.detach(), dim=-1)
        similarity = cosines.sum(dim=-1)  # [B, B]
        # Gumbel-max sampling of one negative per image.
        gumbel_noise = -torch.empty_like(similarity).exponential_().log()
        noisy_logits = similarity / self.temperature + gumbel_noise
        negative_indices = noisy_logits.masked_fill(~is_other_class, -torch.inf).argmax(1)
        prompts = queries.mean(dim=1)  # the classifier is linear, so this averages its logits
        pairs = [
            (prompts, matching_text),
            (prompts, sentences[1 - labels]),
            (prompts[negative_indices], matching_text),
        ]
        logits = self.classifier(torch.stack([torch.cat(pair, dim=1) for pair in pairs]))
        losses = -logits.float().log_softmax(dim=-1)  # [pair, B, class]; class 1 is a match
        has_negative = is_other_class.any(dim=1)
        total = (losses[0, :, 1] + losses[1, :, 0] + losses[2, :, 0] * has_negative).sum()
        return self.weight * total / (2 * len(labels) + has_negative.sum())

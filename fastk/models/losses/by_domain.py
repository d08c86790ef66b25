"""The classification loss of SA-FAS and GAC-FAS, in which every domain counts equally."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.registry import LOSSES
from fastk.structures import Batch, Features


@LOSSES.register_module()
class DomainMeanLoss(nn.Module):
    """A term for each domain: the cross-entropy of its views, divided by the number of domains.

    An absent domain's term is zero. With `DomainHeads`, each domain is scored by its own head.
    """

    def __init__(self, head: nn.Module, num_domains: int) -> None:
        super().__init__()
        has_heads = "domain_scores" in getattr(head, "makes", ())
        self.reads = ("domain_scores",) if has_heads else ("view_logits",)
        self.domains = num_domains

    def forward(self, features: Features, batch: Batch) -> dict[str, Tensor]:
        labels, domains = batch.require("view_labels"), batch.require("domains")
        domain_indices = torch.arange(self.domains, device=domains.device)
        in_domain = domains[:, None] == domain_indices  # [B, domains]
        if "domain_scores" in self.reads:
            scores = (features.made["domain_scores"] * in_domain).sum(dim=-1)
        else:
            scores = features.view_logits[..., 1] - features.view_logits[..., 0]
        losses = F.binary_cross_entropy_with_logits(scores, labels.float(), reduction="none")
        domain_sums = (losses.mean(dim=0)[:, None] * in_domain).sum(dim=0)
        domain_means = domain_sums / in_domain.sum(dim=0).clamp(min=1)
        return {str(index): mean / self.domains for index, mean in enumerate(domain_means)}

"""The head for a backbone that already classifies, such as an ONNX file."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastk.errors import UserError
from fastk.registry import FUSION_HEADS
from fastk.structures import Features


@FUSION_HEADS.register_module()
class OutputHead(nn.Module):
    """Treats the backbone's output [B, width] as class scores. The score is live's log odds.

    Args:
        live: The index of the live class. With one output: 1 if higher is live, and 0 if lower is.
        outputs: "logits" or "probabilities".
    """

    reads = ("image",)
    pretrained = True

    def __init__(self, width: int, live: int, outputs: str) -> None:
        super().__init__()
        if outputs not in ("logits", "probabilities"):
            raise UserError(f"OutputHead has {outputs=}; expected 'logits' or 'probabilities'.")
        class_count = max(width, 2)
        if live not in range(class_count):
            raise UserError(
                f"OutputHead has {live=}; expected an index from 0 to {class_count - 1}."
            )
        self.live = live
        self.outputs = outputs

    def forward(self, features: Features) -> Tensor:
        x = features.image
        if self.outputs == "probabilities":
            if x.min() < 0 or x.max() > 1.001:
                raise UserError("The outputs are not probabilities. Set model.head.outputs=logits.")
            if x.shape[1] == 1:
                x = torch.cat([1 - x, x], dim=1)
            x = x.clamp(min=1e-30).log()
        elif x.shape[1] == 1:
            x = F.pad(x, (1, 0))
        spoof_logits = torch.cat([x[:, : self.live], x[:, self.live + 1 :]], dim=1)
        return torch.stack([spoof_logits.logsumexp(dim=1), x[:, self.live]], dim=1)

"""A pretrained detector's score without CLIP's term, which a clip needs on only a few frames."""

from torch import Tensor, nn

from fastk.models.fas_model import FASModel
from fastk.models.heads.scene_texture import SceneTextureHead


class TextureTerm(nn.Module):
    """Maps RGB uint8 [B, size, size, 3] for each of `input_names` to that score, [B]."""

    def __init__(self, head: SceneTextureHead, branches: nn.ModuleDict) -> None:
        super().__init__()
        self.head = head
        self.input_names = [*head.textures, *head.grids]
        self.branches = nn.ModuleList(branches[name] for name in self.input_names)

    def forward(self, *inputs: Tensor) -> Tensor:
        features = (
            branch(crops.float().permute(0, 3, 1, 2) / 255).float()
            for branch, crops in zip(self.branches, inputs, strict=True)
        )
        return self.head.compute_texture_term(dict(zip(self.input_names, features, strict=True)))


def create_texture_term(model: FASModel) -> TextureTerm | None:
    """Returns None unless the score of `model` is exactly that of a `SceneTextureHead`."""
    has_other_terms = model.has_correction or len(model.known_faces.bonuses) > 0
    if type(model.head) is not SceneTextureHead or has_other_terms or len(model.modalities) > 1:
        return None
    return TextureTerm(model.head, model.branches).eval()

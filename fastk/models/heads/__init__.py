"""Fusion heads: from image and text features to logits."""

from fastk.models.heads.cgm import CGM, CirculantFusion, GatedFusion
from fastk.models.heads.hyperplanes import CosineHead, DomainHeads
from fastk.models.heads.image_only import LinearHead, MLPHead
from fastk.models.heads.multimodal import MapFusionHead, ModalityHeads
from fastk.models.heads.outputs import OutputHead
from fastk.models.heads.pixel_maps import BinaryMapHead, DepthMapHead
from fastk.models.heads.plain_fusion import (
    ConcatFusion,
    FusionHead,
    ProductFusion,
    SumFusion,
    TransformerFusion,
)
from fastk.models.heads.prompt_gate import PromptGateHead
from fastk.models.heads.scene_texture import HeadWithPrior, SceneTextureHead
from fastk.models.heads.similarity import SimilarityHead
from fastk.models.heads.slots import SlotHead
from fastk.models.heads.standardised import StandardisedHead
from fastk.models.heads.style_assembly import StyleAssemblyHead

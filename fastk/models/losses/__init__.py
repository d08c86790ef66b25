"""Losses: each maps (features, batch) to a scalar, or to a dict of named scalars."""

from fastk.models.losses.adversarial import DomainAdversarialLoss
from fastk.models.losses.by_domain import DomainMeanLoss
from fastk.models.losses.contrastive import SupConLoss
from fastk.models.losses.cross_entropy import CrossEntropyLoss, OneHotLoss
from fastk.models.losses.cross_modal_focal import CrossModalFocalLoss
from fastk.models.losses.discrepancy import MMDLoss
from fastk.models.losses.gd_fas import GroupScaledLoss, OrthogonalDomainLoss, ProjectedViewLoss
from fastk.models.losses.gram import LiveGramLoss
from fastk.models.losses.knowledge_guided import KnowledgeGuidedLoss
from fastk.models.losses.patch_alignment import PatchAlignmentLoss
from fastk.models.losses.pixel_maps import BinaryMapLoss, DepthMapLoss
from fastk.models.losses.prompt_matching import PromptMatchingLoss
from fastk.models.losses.prototypes import PrototypeLoss
from fastk.models.losses.regression import SquaredErrorLoss, TextRegressionLoss
from fastk.models.losses.single_side import AsymmetricTripletLoss, SingleSideAdversarialLoss
from fastk.models.losses.style_contrast import StyleContrastLoss
from fastk.models.losses.views import SimCLRLoss, ViewConsistencyLoss

"""Backbones: image encoders."""

from fastk.models.backbones.backbone import Backbone
from fastk.models.backbones.cdcn import CDCN
from fastk.models.backbones.clip_vit import OpenClipViT
from fastk.models.backbones.closeness import ClosenessInput
from fastk.models.backbones.minifasnet import MiniFASNet
from fastk.models.backbones.mmpretrain_model import MMPretrainModel
from fastk.models.backbones.onnx_model import OnnxModel
from fastk.models.backbones.pooled_blocks import PooledBlocks
from fastk.models.backbones.screen_grid import ScreenGridDetector
from fastk.models.backbones.streams import SeparateStreams, SharedStreams
from fastk.models.backbones.timm_model import TimmModel
from fastk.models.backbones.transformers_model import TransformersModel

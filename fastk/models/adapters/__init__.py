"""Adapters: small modules inside a backbone."""

from fastk.models.adapters.ensemble import EnsembleAdapter
from fastk.models.adapters.feature_maps import DropBlock, MixStyle
from fastk.models.adapters.fwt import FeatureWiseTransform
from fastk.models.adapters.lora import LoRA
from fastk.models.adapters.statistical import StatisticalAdapter
from fastk.models.adapters.uncertainty import UncertaintyAdapter

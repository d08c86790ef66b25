"""Batch augmentations. Each maps images [B, 3, H, W] in 0..1 to the same shape and range.

They run on the images' device, with a separate random draw for each image.
"""

from fastk.data.augment.base import RandomApply
from fastk.data.augment.camera import Blur, PoorCamera
from fastk.data.augment.color import ChannelShift, ColourJitter, Gamma, Grey, Saturation
from fastk.data.augment.geometry import Erasing, Flip, ResizedCrop, Rotation
from fastk.data.augment.recapture import SimulatedPrint, SimulatedReplay

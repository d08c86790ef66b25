"""Detects a screen's pixel grid, or a print's halftone, in the spectrum of a face.

A periodic pattern is an isolated peak. Edges and hair are lines or broad regions, compression has
known frequencies, and a striped garment does not cover the whole face.
"""

import torch
from torch import Tensor, nn

from fastk.models.backbones.backbone import Backbone
from fastk.registry import BACKBONES
from fastk.runtime.faces.inputs import FaceSpectrum

TILE_SIZE = 64  # pixels
MIN_FREQUENCY = 0.12  # cycles per pixel
DIGITAL_PERIODS = (8, 3)  # pixels: of JPEG blocks, and of the rounding in a 1.5x or 3x enlargement
NEIGHBOR_OFFSETS = ((0, 3), (3, 0), (2, 2), (2, -2))  # bins; beyond the main lobe of a peak
MIN_BAND_FRACTION = 0.5  # of a peak's mean height, which each band of the face must reach
NOISE_FLOOR = 0.6  # in the spectrum's uint8 levels


def _is_near_lattice(period: int, radius: float) -> Tensor:
    """Returns a mask [S, S] of the bins around the harmonics of a pattern of `period` pixels."""
    spacing = TILE_SIZE / period
    indices = torch.arange(TILE_SIZE)
    is_near = (indices - spacing * (indices / spacing).round()).abs() <= radius
    return is_near[:, None] & is_near


def _select_bins() -> Tensor:
    """Returns the flat indices of the bins in which a peak counts."""
    frequencies = torch.fft.fftfreq(TILE_SIZE)
    is_counted = frequencies[:, None].hypot(frequencies) > MIN_FREQUENCY
    # A sensor's row noise, video macroblocks and resizing are exactly horizontal or vertical.
    is_counted &= (frequencies[:, None] != 0) & (frequencies != 0)
    for period in DIGITAL_PERIODS:
        is_counted &= ~_is_near_lattice(period, radius=1)
    return is_counted.flatten().nonzero()[:, 0]


class PeakHeight(nn.Module):
    """Maps log spectra [B, bands, S, S] to their highest peak [B, 1], in units of their noise."""

    bins: Tensor
    neighbor_bins: Tensor  # [2, directions, bins]

    def __init__(self) -> None:
        super().__init__()
        bins = _select_bins()
        grid = torch.arange(TILE_SIZE**2).reshape(TILE_SIZE, TILE_SIZE)
        neighbors = [
            grid.roll((sign * rows, sign * columns), (0, 1)).flatten()[bins]
            for sign in (1, -1)
            for rows, columns in NEIGHBOR_OFFSETS
        ]
        self.register_buffer("bins", bins, persistent=False)
        self.register_buffer(
            "neighbor_bins", torch.stack(neighbors).unflatten(0, (2, -1)), persistent=False
        )

    def _subtract_background(self, spectra: Tensor) -> Tensor:
        """A bin's background is the highest mean of two opposite neighbours, so a line has none."""
        background = spectra[:, :, self.neighbor_bins].mean(dim=2).amax(dim=2)
        heights = spectra[:, :, self.bins] - background
        return heights - heights.mean(dim=2, keepdim=True)

    def forward(self, spectra: Tensor) -> Tensor:
        spectra = spectra.flatten(2)
        heights = self._subtract_background(spectra.mean(dim=1, keepdim=True))
        lowest_band = self._subtract_background(spectra).amin(dim=1, keepdim=True)
        peak = heights.minimum(lowest_band / MIN_BAND_FRACTION).amax(dim=2)
        return peak / (heights.abs().mean(dim=2) + NOISE_FLOOR)


@BACKBONES.register_module()
class ScreenGridDetector(Backbone):
    """A branch's backbone with no weights: the face's spectrum to its highest peak, [B, 1].

    Noise alone gives about 4. A peak is evidence of an attack; its absence is no evidence of life.
    """

    crop_rule = FaceSpectrum()

    def __init__(self) -> None:
        super().__init__(
            nn.Identity(),
            [PeakHeight()],
            nn.Identity(),
            width=1,
            input_size=TILE_SIZE,
            mean=(0.0, 0.0, 0.0),
            std=(1 / 255,) * 3,
        )

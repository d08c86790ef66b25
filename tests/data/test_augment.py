"""The augmentations, against torchvision where it has an equivalent."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.functional import (
    adjust_brightness,
    adjust_contrast,
    adjust_hue,
    adjust_saturation,
    gaussian_blur,
    hflip,
    rgb_to_grayscale,
)

from fastk.data.augment import (
    Blur,
    ChannelShift,
    ColourJitter,
    Erasing,
    Flip,
    Gamma,
    Grey,
    ResizedCrop,
    Rotation,
    Saturation,
    SimulatedPrint,
    SimulatedReplay,
    recapture,
)
from fastk.data.augment.color import shift_hue
from fastk.data.views import Views


def test_flip_is_sampled_per_image():
    torch.manual_seed(0)
    images = torch.rand(400, 3, 4, 4)
    output = Flip(0.25)(images)
    flipped, unchanged = (
        (output == candidate).flatten(1).all(1) for candidate in (hflip(images), images)
    )
    assert (flipped ^ unchanged).all()
    assert 70 < flipped.sum() < 130


def test_saturation_matches_torchvision():
    torch.manual_seed(0)
    images = 0.3 + 0.4 * torch.rand(200, 3, 4, 4)
    output = Saturation(0.2, 0.5)(images)
    factors = (output[:, 0] - output[:, 2]).norm(dim=(1, 2)) / (images[:, 0] - images[:, 2]).norm(
        dim=(1, 2)
    )
    expected = [
        adjust_saturation(image, float(factor))
        for image, factor in zip(images, factors, strict=True)
    ]
    assert_close(output, torch.stack(expected), atol=1e-4, rtol=0)
    assert 0.8 <= factors.min() < 0.83
    assert 1.17 < factors.max() <= 1.2
    assert 70 < (factors == 1).sum() < 130


def test_fixed_views_ignore_global_seed():
    views = Views({"main": [dict(type="Saturation", probability=1)]}, fixed_views=3)
    crop = np.random.default_rng(1).integers(0, 255, (8, 8, 3), np.uint8)
    outputs = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        outputs.append([views.draw_fixed_view(crop, view)[0].tobytes() for view in range(3)])
    assert outputs[0] == outputs[1]
    assert outputs[0][0] == crop.tobytes()
    assert len(set(outputs[0])) == 3


def test_hue_and_grey_match_torchvision():
    images, turns = torch.rand(6, 3, 8, 8), torch.linspace(-0.5, 0.5, 6)
    expected = [adjust_hue(image, float(turn)) for image, turn in zip(images, turns, strict=True)]
    assert_close(shift_hue(images, turns.reshape(6, 1, 1, 1)), torch.stack(expected))
    assert_close(Grey(1)(images), rgb_to_grayscale(images, 3), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "adjust"), [("brightness", adjust_brightness), ("contrast", adjust_contrast)]
)
def test_colour_jitter_matches_torchvision(change, adjust):
    torch.manual_seed(0)
    images = 0.35 + 0.3 * torch.rand(50, 3, 4, 4)
    strengths = dict(brightness=0, contrast=0, saturation=0, hue=0) | {change: 0.4}
    output = ColourJitter(**strengths, probability=1)(images)
    factors = output.std(dim=(1, 2, 3)) / images.std(dim=(1, 2, 3))
    expected = [adjust(image, float(factor)) for image, factor in zip(images, factors, strict=True)]
    assert_close(output, torch.stack(expected), atol=1e-3, rtol=0)
    assert 0.6 <= factors.min() < 0.7
    assert 1.3 < factors.max() <= 1.4


def test_blur_matches_torchvision():
    images = torch.rand(2, 3, 20, 20)
    output = Blur((1.0, 1.0), probability=1)(images)
    assert_close(output[..., 3:-3, 3:-3], gaussian_blur(images, 7, 1.0)[..., 3:-3, 3:-3])


def test_resized_crop_area_and_ratio_are_in_range():
    torch.manual_seed(0)
    ramp = ((torch.arange(64) + 0.5) / 64).expand(64, 64)
    output = ResizedCrop()(torch.stack([ramp, ramp.T, ramp]).expand(500, -1, -1, -1))
    width = 2 * (output[:, 0, 32, 48] - output[:, 0, 32, 16])
    height = 2 * (output[:, 1, 48, 32] - output[:, 1, 16, 32])
    area, ratio = width * height, width / height
    assert (area.min().item(), area.max().item()) == pytest.approx((0.08, 1), abs=0.02)
    assert (ratio.min().item(), ratio.max().item()) == pytest.approx((3 / 4, 4 / 3), abs=0.02)
    assert (output[:, 0, 32, 2:-2].diff() > 0).all()  # the window is inside the image


@pytest.mark.parametrize(("kind", "attack"), [(SimulatedPrint, 1), (SimulatedReplay, 2)])
def test_simulated_attack_relabels_changed_live_images(kind, attack):
    torch.manual_seed(0)
    images, labels = torch.rand(300, 3, 20, 20), torch.arange(300) % 2
    attacks = 3 * (1 - labels)
    output, new_labels, new_attacks = kind(0.3)(images, labels, attacks)
    changed = (output != images).flatten(1).any(dim=1)
    assert changed.float().mean() == pytest.approx(0.3, abs=0.08)
    assert new_labels.equal(labels * ~changed)
    assert new_attacks.equal(torch.where(changed & (labels == 1), attack, attacks))
    assert 0 <= output.min() <= output.max() <= 1


def test_dot_halftone_order_matches_fas_aug():
    order = [(0, 1), (2, 2), (0, 0), (2, 0), (0, 2), (1, 2), (2, 1), (1, 0), (1, 1)]
    ramp = (0.2 + 0.06 * torch.arange(10.0)).repeat_interleave(3).expand(1, 3, 3, 30)
    is_white = recapture.add_dot_halftone(ramp)[0, 0] > ramp[0, 0]
    for level, cell in enumerate(is_white.split(3, dim=1)):
        assert {*map(tuple, cell.nonzero().tolist())} == {*order[:level]}


def test_blue_noise_lacks_low_frequencies():
    power = (
        torch.fft.rfft2(recapture.add_blue_noise(torch.full((9, 3, 64, 64), 0.5)) - 0.5).abs() ** 2
    )
    assert power[..., 1:5, 1:5].mean() < 0.1 * power[..., 28:33, 28:33].mean()


def test_gamma_shift_rotation_crop_and_erasing():
    images = torch.rand(20, 3, 16, 16) / 2 + 0.25
    assert_close(Gamma((2, 2), 1)(images), images**2)
    shifts = (ChannelShift(0.08, 1)(images) - images).flatten(2)
    assert shifts.std(dim=2).max() < 1e-6 < 0.05 < shifts.abs().max() <= 0.08
    rotated = Rotation(180, 1, black=True)(images)
    assert rotated[..., 0, 0].min() == 0 < rotated[..., 8, 8].min()
    ramps = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, 16)] * 2, indexing="xy"))
    x_ramp, y_ramp = ResizedCrop((0.25, 0.25), 1)(ramps[None])[0]
    assert (x_ramp[0, 12] - x_ramp[0, 4]).item() == pytest.approx(4 / 15, abs=1e-4)
    assert (y_ramp[12, 0] - y_ramp[4, 0]).item() == pytest.approx(4 / 15, abs=1e-4)
    erased = Erasing((0.3, 0.5), None, 1)(images)
    assert_close(erased.mean(dim=(2, 3)), images.mean(dim=(2, 3)))
    assert (erased != images).float().mean() > 0.25

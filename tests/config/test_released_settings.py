"""Settings that follow a method's released code."""

from itertools import product

import pytest

from fastk.config.loading import load_config


def test_ssdg_validates_every_10_steps():
    assert load_config("ssdg/ocim_leave_o").train_cfg.val_interval == 10


@pytest.mark.parametrize(("method", "target"), [*product(("v", "it", "mcl"), "wcs")])
def test_flip_samples_8_per_domain_on_wcs(method, target):
    config = load_config(f"flip_{method}/wcs_leave_{target}")
    assert config.train_cfg.batch_size == dict(per_domain=8)
    assert config.protocol.target == dict(w="wmca", c="cefa", s="surf")[target]

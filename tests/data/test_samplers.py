"""The balanced batch sampler."""

import numpy as np

from fastk.data.samplers import BalancedSampler

LIVE = np.r_[[1] * 5, [0] * 40, [1] * 7, [0] * 3, [1] * 11, [0] * 90]
DOMAINS = np.r_[[0] * 45, [1] * 10, [2] * 101]


def test_batches_are_balanced_by_class_and_domain():
    rows = BalancedSampler().sample(LIVE, DOMAINS, 32, range(30), seed=0)
    stratum_counts = np.array([np.bincount(DOMAINS[batch] * 2 + LIVE[batch]) for batch in rows])
    assert (LIVE[rows].sum(axis=1) == 16).all()
    assert set(stratum_counts.flat) == {5, 6}
    assert (stratum_counts[:3].sum(axis=0) == 16).all()
    draw_counts = np.bincount(rows.flat)
    assert np.ptp(draw_counts[66:]) == 1  # 160 draws over these 90 rows


def test_batch_depends_only_on_seed_and_step():
    all_batches = BalancedSampler().sample(LIVE, DOMAINS, 3, range(50), seed=1)
    assert (
        BalancedSampler().sample(LIVE, DOMAINS, 3, range(37, 38), seed=1) == all_batches[37]
    ).all()
    assert (BalancedSampler().sample(LIVE, DOMAINS, 3, range(50), seed=2) != all_batches).any()


def test_classes_are_balanced_with_single_class_domain():
    live, domains = np.array([1, 0, 1, 1]), np.array([0, 0, 1, 2])
    assert (
        live[BalancedSampler().sample(live, domains, 6, range(4), seed=0)].sum(axis=1) == 3
    ).all()

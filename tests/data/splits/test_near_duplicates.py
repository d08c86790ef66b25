"""The near-duplicate search, against an exhaustive comparison."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from fastk.data.splits.holdout import split_holdout
from fastk.data.splits.near_duplicates import (
    MAX_HAMMING_DISTANCE,
    find_connected_components,
    find_near_pairs,
)
from fastk.structures import Sample
from support.training import touch_files, write_image


def flip_bits(hashes, bits, rng):
    masks = [sum(1 << int(bit) for bit in rng.choice(64, bits, replace=False)) for _ in hashes]
    return hashes ^ np.array(masks, np.uint64)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_components_match_exhaustive_search(count):
    rng = np.random.default_rng(0)
    steps = [rng.integers(2**64, size=count, dtype=np.uint64)]
    for bits in (0, MAX_HAMMING_DISTANCE, 5, MAX_HAMMING_DISTANCE + 1, 3):
        steps.append(flip_bits(steps[-1], bits, rng))
    hashes = rng.permutation(np.concatenate(steps))
    _, expected = connected_components(
        np.bitwise_count(hashes[:, None] ^ hashes) <= MAX_HAMMING_DISTANCE
    )
    actual = find_connected_components(hashes)
    assert np.array_equal(actual[:, None] == actual, expected[:, None] == expected)


def test_equal_hashes_take_linear_time_and_are_all_compared():
    is_compared = np.zeros(3000, bool)
    max_pair_count = 0
    for first, second in find_near_pairs(np.zeros(3000, np.uint64)):
        max_pair_count = max(max_pair_count, len(first))
        is_compared[first[second < 300]] = is_compared[second[first < 300]] = True
    assert is_compared.all()
    assert max_pair_count < 20 * 3000


def test_holdout_tolerates_unreadable_file(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(10, 32, 32, 3), dtype=np.uint8)
    paths = [write_image(tmp_path / f"{i}.png", image) for i, image in enumerate(images)]
    paths.append(touch_files(tmp_path, "empty.png") / "empty.png")
    train, validation, _ = split_holdout([Sample(path, i < 5) for i, path in enumerate(paths)], 0.2)
    assert sorted(sample.path for sample in train + validation) == paths

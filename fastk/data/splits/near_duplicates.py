"""Finds near-duplicate images by perceptual hash, without comparing every pair."""

from collections.abc import Iterator

import cv2
import numpy as np

MAX_HAMMING_DISTANCE = 8  # of a 64-bit perceptual hash
PERMUTATION_COUNT = 64  # bit orders by which the hashes are sorted
WINDOW_SIZE = 16  # successors that each hash is compared with, in each order


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    """Converts a uint8 RGB `image` [H, W, 3] to grey, float32 [32, 32]."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA).astype(np.float32)


def compute_perceptual_hash(thumbnail: np.ndarray) -> int:
    """Returns one bit for each of the 64 lowest frequencies of `thumbnail` [32, 32]."""
    low_frequencies = cv2.dct(thumbnail)[:8, :8]
    return int.from_bytes(np.packbits(low_frequencies > np.median(low_frequencies)).tobytes())


def find_near_pairs(hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of index pairs into `hashes`, uint64 [N], within MAX_HAMMING_DISTANCE.

    The hashes are sorted under several bit permutations, and each is compared with its successors,
    so a pair may recur. Among 600,000 random hashes this misses under 1% of the farthest pairs.
    """
    rng = np.random.default_rng(0)
    octets = np.ascontiguousarray(hashes).view(np.uint8).reshape(-1, 8).T.copy()
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    for _ in range(PERMUTATION_COUNT):
        weights = np.uint64(1) << rng.permutation(64).astype(np.uint64).reshape(8, 8)
        keys = np.sum(
            [
                (bits @ bit_weights)[octet]
                for bit_weights, octet in zip(weights, octets, strict=True)
            ],
            axis=0,
        )
        # Randomise the low bits, so that equal hashes have different neighbours in each order.
        order = np.argsort(keys ^ rng.integers(1 << 16, size=len(keys), dtype=np.uint64))
        sorted_hashes = hashes[order]
        firsts, seconds = [], []
        for offset in range(1, WINDOW_SIZE + 1):
            distances = np.bitwise_count(sorted_hashes[:-offset] ^ sorted_hashes[offset:])
            near = np.flatnonzero(distances <= MAX_HAMMING_DISTANCE)
            firsts.append(order[near])
            seconds.append(order[near + offset])
        yield np.concatenate(firsts), np.concatenate(seconds)


def find_connected_components(hashes: np.ndarray) -> np.ndarray:
    """Returns a component id [N] for `hashes` [N], in the graph whose edges are near pairs."""
    from scipy.sparse import coo_array, csgraph  # type: ignore[import-untyped]

    distinct, inverse = np.unique(hashes, return_inverse=True)
    components = np.arange(len(distinct))
    for first, second in find_near_pairs(distinct):
        if (is_new_edge := components[first] != components[second]).any():
            edges = components[first[is_new_edge]], components[second[is_new_edge]]
            adjacency = coo_array(
                (np.ones(is_new_edge.sum(), bool), edges), shape=(len(components), len(components))
            )
            components = csgraph.connected_components(adjacency, directed=False)[1][components]
    return components[inverse]

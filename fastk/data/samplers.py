"""Samplers: which crops each training step gets."""

import numpy as np

from fastk.registry import SAMPLERS


def _index_shuffled_epochs(rows: np.ndarray, draws: np.ndarray, *seed: int) -> np.ndarray:
    """Indexes by `draws` an endless sequence that repeats `rows`, reshuffled every epoch."""
    epochs, offsets = np.divmod(draws, len(rows))
    distinct_epochs, epoch_indices = np.unique(epochs, return_inverse=True)
    permutations = [
        np.random.default_rng([*seed, epoch]).permutation(rows) for epoch in distinct_epochs
    ]
    return np.reshape(permutations, (-1, len(rows)))[epoch_indices, offsets]


@SAMPLERS.register_module()
class BalancedSampler:
    """The default sampler: alternates the classes, and samples each one's domains round-robin.

    When a batch does not divide evenly, the remainder rotates.
    """

    def sample(
        self, labels: np.ndarray, domains: np.ndarray, batch_size: int, steps: range, seed: int
    ) -> np.ndarray:
        """From each crop's label and domain, [N], to crop indices, [len(steps), batch_size]."""
        slots = np.arange(steps.start * batch_size, steps.stop * batch_size)
        rows = np.empty_like(slots)
        classes = np.unique(labels).tolist()  # only live, under protocol.one_class
        for class_index, label in enumerate(classes):
            class_domains = np.unique(domains[labels == label])
            draw_indices, domain_positions = np.divmod(slots // len(classes), len(class_domains))
            for position, domain in enumerate(class_domains):
                stratum_rows = np.flatnonzero((labels == label) & (domains == domain))
                slot_mask = (slots % len(classes) == class_index) & (domain_positions == position)
                rows[slot_mask] = _index_shuffled_epochs(
                    stratum_rows, draw_indices[slot_mask], seed, label, position
                )
        return rows.reshape(len(steps), batch_size)


@SAMPLERS.register_module()
class ShuffledSampler:
    """Draws every crop once per epoch, in a new order, without balancing classes or domains."""

    def sample(
        self, labels: np.ndarray, domains: np.ndarray, batch_size: int, steps: range, seed: int
    ) -> np.ndarray:
        """From each crop's label and domain, [N], to crop indices, [len(steps), batch_size]."""
        draws = np.arange(len(steps) * batch_size)
        return _index_shuffled_epochs(np.arange(len(labels)), draws, seed, steps.start).reshape(
            -1, batch_size
        )

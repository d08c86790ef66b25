"""Builds a protocol's partition, and counts its samples."""

from collections import Counter

from fastk.config.loading import load_config
from fastk.data.splits.protocol import Protocol
from fastk.runtime.datasets.configs import make_dataset_config
from support.training import CCPE_CONFIG


def build_test_partition(data=None, protocol=None, root="data", **options):
    overrides = {f"protocol.{key}": value for key, value in options.items()}
    config = load_config(CCPE_CONFIG, overrides, protocol, data and make_dataset_config(data))
    return Protocol(**config.protocol).partition(root)


def count_classes(samples):
    """Returns (live count, spoof count)."""
    totals = Counter(sample.live for sample in samples)
    return totals[True], totals[False]


def count_by_domain(samples):
    return {
        domain: count_classes(sample for sample in samples if sample.domain == domain)
        for domain in {sample.domain for sample in samples}
    }

"""Seeds and inspects the global random number generators of torch, Python and NumPy."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

import numpy as np
import torch


def seed_cpu_generators(seed: int) -> None:
    """Seeds Python's, NumPy's and torch's CPU generator."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def fork_rng(seed: int) -> Iterator[None]:
    """Seeds the CPU generators inside the block, and restores them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_cpu_generators(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def get_python_rng_state() -> str:
    """Returns a value that changes whenever Python's or NumPy's global generator is used."""
    return sha256(pickle.dumps([random.getstate(), np.random.get_state()])).hexdigest()


def get_rng_state(device: torch.device) -> object:
    """Returns a value that changes whenever any generator is used, including the device's."""
    torch_states = [torch.get_rng_state()]
    if device.type != "cpu":
        torch_states.append(torch.get_device_module(device).get_rng_state(device))
    return get_python_rng_state(), [state.tolist() for state in torch_states]

"""Finds the operators that prevent CUDA graph capture."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class ObstacleRecorder(TorchDispatchMode):
    """Records operators that synchronize, have data-dependent shapes, or copy from the host."""

    def __init__(self):
        super().__init__()
        self.operator_names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            is_obstacle = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
            is_obstacle = name == "lift_fresh" or bool(tags & set(operator.tags))
        if is_obstacle:
            self.operator_names.append(name)
        return operator(*args, **(kwargs or {}))


def find_capture_obstacles(trainer):
    batch = trainer.load_batch(1)
    with ObstacleRecorder() as recorder:
        trainer.backward(batch)
    return recorder.operator_names

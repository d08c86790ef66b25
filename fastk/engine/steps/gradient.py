"""The default training step."""

from torch import Tensor

from fastk.engine.steps.trainer import Trainer
from fastk.registry import STEPS
from fastk.structures import Batch


@STEPS.register_module()
class GradientStep:
    """One backward pass and one optimizer update. It is the default."""

    def run(self, trainer: Trainer, batch: Batch) -> dict[str, Tensor]:
        """Returns the scalars to log, which include `loss`."""
        losses = trainer.backward(batch)
        trainer.update()
        return losses

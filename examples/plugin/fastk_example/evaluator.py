"""An evaluator: one more entry in every metrics object."""

from fastk.evaluation.metrics import Scores
from fastk.registry import EVALUATORS


@EVALUATORS.register_module()
class DoorCost:
    """Letting a spoof in costs `ratio` times as much as turning a person away."""

    def __init__(self, ratio: float = 10.0) -> None:
        self.ratio = ratio
        self.better = {"door_cost": "lower"}  # so that tables can mark the best value

    def evaluate(self, scores: Scores, threshold: float) -> dict[str, float]:
        let_in, turned_away = (
            scores.spoof.accept_rate(threshold),
            scores.live.reject_rate(threshold),
        )
        return {"door_cost": self.ratio * let_in + turned_away}

"""Exact error rates, computed from sorted scores.

Higher is live, and a presentation is accepted at `score >= threshold`.
"""

from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from fastk.errors import UserError
from fastk.evaluation.origins import Origins, count_distinct
from fastk.runtime.thresholds import find_lowest_threshold


class Presentations:
    """The sorted scores of one class or attack species.

    A presentation with no finite score, because no face was found, counts as rejected at every
    threshold and does not influence the choice of a threshold.

    Args:
        scores: [N].
        clips: [N], the index of each presentation's clip.
    """

    def __init__(self, scores: np.ndarray, clips: np.ndarray) -> None:
        is_scored = np.isfinite(scores)
        self.scores = np.sort(scores[is_scored])
        self._clips = clips[is_scored]
        self.total = len(scores)
        self.unscored = self.total - len(self.scores)

    @property
    def clip_count(self) -> int:
        """The number of clips that have a score. The frames of one clip count once."""
        return count_distinct(self._clips)

    def count_accepted(self, threshold: ArrayLike) -> np.ndarray:
        """Counts the scores at or above `threshold`, which may be an array."""
        return len(self.scores) - np.searchsorted(self.scores, np.asarray(threshold))

    def accept_rate(self, threshold: float) -> float:
        """The fraction of all presentations that are accepted."""
        return int(self.count_accepted(threshold)) / self.total

    def reject_rate(self, threshold: float) -> float:
        """The fraction of all presentations that are rejected, unscored ones included."""
        return (self.total - int(self.count_accepted(threshold))) / self.total

    def find_threshold(self, rate: float) -> float:
        """Returns the lowest threshold that accepts at most `rate` of the scored presentations."""
        # Exact arithmetic, because 0.29 * 100 is below 29 in floating point.
        accepted_count = int(Fraction(str(rate)) * len(self.scores))
        return find_lowest_threshold(self.scores, accepted_count)


class Scores:
    """One score for each presentation, with its class and attack species.

    Args:
        scores: [N]; higher is live, and NaN means that no face was found.
        live: [N], True for live. Or the samples' Origins, which also give subjects and clips.
        attack: [N], each attack's species. It is ignored if `live` is an Origins.

    Attributes:
        values: The scores in their original order, [N].
        live: The live Presentations.
        spoof: The Presentations of all attacks.
        species: The Presentations of each attack species, by name.
        are_probabilities: Whether the scores are probabilities of live. Otherwise they are logits.
    """

    are_probabilities = False

    def __init__(
        self, scores: ArrayLike, live: ArrayLike | Origins, attack: ArrayLike = ""
    ) -> None:
        self.values = np.asarray(scores, np.float64)
        if not isinstance(live, Origins):
            attacks = np.broadcast_to(np.asarray(attack, str), self.values.shape).tolist()
            live = Origins(live, {"attack": attacks})
        self.origins = live
        self.live = self._select_rows(live.live)
        self.spoof = self._select_rows(~live.live)
        for name, group in (("live", self.live), ("spoof", self.spoof)):
            if not group.scores.size:
                raise UserError(f"No {name} sample has a score; the metrics need both classes.")
        self.species = {name: self._select_rows(rows) for name, rows in live.species.items()}

    def _select_rows(self, rows: np.ndarray) -> Presentations:
        return Presentations(self.values[rows], self.origins.clips[rows])

    def select_samples(self, rows: np.ndarray) -> Scores:
        """Returns the scores at `rows`, in which a presentation may recur."""
        scores = Scores(self.values[rows], self.origins.select_samples(rows))
        scores.are_probabilities = self.are_probabilities
        return scores

    def compute_error_mask(self, threshold: float) -> np.ndarray:
        """Returns a mask, [N], of the presentations that are misclassified."""
        return (self.values >= threshold) != self.origins.live

    def split_by_domain(self) -> dict[str, Scores]:
        """Returns the scores of each domain in which both classes have a score."""
        live = self.origins.live
        is_scored = np.isfinite(self.values)
        return {
            name: Scores(self.values[rows], live[rows])
            for name, rows in self.origins.domains.items()
            if len(np.unique(live[rows][is_scored[rows]])) == 2
        }


def find_eer_threshold(scores: Scores) -> float:
    """The threshold at which the two error rates are closest; the highest, if several are.

    The candidates are the lowest score and the midpoints between neighbouring scores.
    """
    live, spoof = scores.live, scores.spoof
    distinct = np.unique(np.concatenate([live.scores, spoof.scores]))
    below, above = distinct[:-1], distinct[1:]
    midpoints = np.maximum(below / 2 + above / 2, np.nextafter(below, np.inf))
    candidates = np.concatenate([distinct[:1], midpoints])
    false_accepts = spoof.count_accepted(candidates)
    false_rejects = len(live.scores) - live.count_accepted(candidates)
    # Cross-multiplied, so that ties are exact.
    gap = np.abs(false_accepts * len(live.scores) - false_rejects * len(spoof.scores))
    return float(candidates[np.flatnonzero(gap == gap.min())[-1]])


def compute_hter(scores: Scores, threshold: float) -> float:
    """Half total error rate: the mean of the false acceptance and false rejection rates."""
    return (scores.spoof.accept_rate(threshold) + scores.live.reject_rate(threshold)) / 2


def compute_apcer(scores: Scores, threshold: float) -> float:
    """The fraction of attacks that are accepted, for the worst species."""
    return max(species.accept_rate(threshold) for species in scores.species.values())


def compute_acer(scores: Scores, threshold: float) -> float:
    """The mean of APCER and the fraction of live presentations that are rejected."""
    return (compute_apcer(scores, threshold) + scores.live.reject_rate(threshold)) / 2


def compute_eer(scores: Scores) -> float:
    """Equal error rate: the HTER at `find_eer_threshold`."""
    return compute_hter(scores, find_eer_threshold(scores))


def compute_auc(scores: Scores) -> float:
    """Area under the ROC curve: how often a live score exceeds an attack's. A tie counts half."""
    live, spoof = scores.live, scores.spoof
    lower_count = np.searchsorted(spoof.scores, live.scores, "left").sum()
    lower_or_equal_count = np.searchsorted(spoof.scores, live.scores, "right").sum()
    # An unscored presentation ranks below every score, and ties with another unscored one.
    unscored_statistic = spoof.unscored * (2 * len(live.scores) + live.unscored)
    doubled_u_statistic = int(lower_count + lower_or_equal_count) + unscored_statistic
    return doubled_u_statistic / (2 * live.total * spoof.total)


def compute_tpr_at_fpr(scores: Scores, fpr: float) -> float:
    """The largest fraction of live presentations accepted while at most `fpr` of attacks are."""
    return scores.live.accept_rate(scores.spoof.find_threshold(fpr))


def compute_bpcer_at_apcer(scores: Scores, apcer: float) -> float:
    """BPCER when no species' APCER exceeds `apcer`. As in Bob, thresholds are attack scores."""
    thresholds = []
    for species in scores.species.values():
        threshold = species.find_threshold(apcer)
        accepted_scores = species.scores[species.scores >= threshold]
        thresholds.append(accepted_scores[0] if accepted_scores.size else threshold)
    return scores.live.reject_rate(max(thresholds))


def compute_ece(scores: Scores, bin_count: int = 15) -> float:
    """Expected calibration error (Guo et al., 2017), of the presentations that have a score.

    It is the weighted mean of |accuracy - confidence| over `bin_count` equal confidence bins.
    """
    is_scored = np.isfinite(scores.values)
    values = scores.values[is_scored]
    probability = values if scores.are_probabilities else np.exp(-np.logaddexp(0, -values))
    confidence = np.maximum(probability, 1 - probability)
    is_correct = (probability >= 0.5) == scores.origins.live[is_scored]
    bin_indices = np.ceil(confidence * bin_count).astype(int)
    gaps = np.bincount(bin_indices, is_correct - confidence)
    return float(np.abs(gaps).sum() / len(values))


def compute_log_loss(scores: Scores) -> float:
    """Cross-entropy of scores that are logits, with the two classes weighted equally."""
    live_loss = np.logaddexp(0, -scores.live.scores).mean()
    spoof_loss = np.logaddexp(0, scores.spoof.scores).mean()
    return float(live_loss + spoof_loss) / 2

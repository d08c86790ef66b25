"""The score files from which a threshold is selected."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from math import ceil, floor, isfinite
from pathlib import Path

from fastk.errors import UserError
from fastk.runtime.datasets.samples import Sample
from fastk.runtime.datasets.tables import format_table, read_table

UNNAMED_SPECIES = "unspecified"
ScoredSamples = Sequence[tuple[Sample, float]]  # NaN is a sample with no score


def get_clip_key(sample: Sample) -> Hashable:
    """Returns a key that is equal for the frames of one clip."""
    return (sample.domain, sample.subject, sample.video) if sample.video else sample.path


@dataclass
class ScoreGroup:
    """The finite scores of the live class or of one attack species."""

    scores: list[float] = field(default_factory=list)
    clips: set[Hashable] = field(default_factory=set)
    unscored_count: int = 0

    def require_enough_clips(self, rate: float, rate_name: str, description: str) -> None:
        """Raises unless the clips can support `rate`. `description` names them in the error."""
        if len(self.clips) >= (required_count := ceil(1 / Fraction(str(rate)))):
            return
        unscored = f", and {self.unscored_count} files with no score do not count"
        advice = "Run `fastk calibrate` on more captures"
        if len(self.clips) > 1:
            advice += f", or request a rate of at least {ceil(1000 / len(self.clips)) / 1000:g}"
        raise UserError(
            f"{rate_name} {100 * rate:g}% needs at least {required_count} {description}, and there "
            f"are {len(self.clips)}; frames of one clip count once"
            f"{unscored if self.unscored_count else ''}. {advice}."
        )

    def count_allowed_errors(self, rate: float) -> int:
        """Returns how many clips may be errors, so that a new one is an error at most at `rate`.

        A new score ranks uniformly among n others, so it passes the (k + 1)th with probability
        (k + 1) / (n + 1). That exceeds k / n, which matters when n is small.
        """
        return floor(Fraction(str(rate)) * (len(self.clips) + 1)) - 1


def group_scores(samples: ScoredSamples) -> tuple[ScoreGroup, dict[str, ScoreGroup]]:
    """Returns the live group, and the group of each attack species."""
    live_group, groups_by_species = ScoreGroup(), defaultdict[str, ScoreGroup](ScoreGroup)
    for sample, score in samples:
        group = live_group if sample.live else groups_by_species[sample.attack or UNNAMED_SPECIES]
        if isfinite(score):
            group.scores.append(score)
            group.clips.add(get_clip_key(sample))
        else:
            group.unscored_count += 1
    return live_group, dict(sorted(groups_by_species.items()))


def read_scored_samples(file: Path) -> ScoredSamples:
    """Reads a score file that fastk wrote. A row with no path gets its index as one."""
    table = read_table(file, ("label", "score"))
    scores = table.parse_column("score", lambda cell: float(cell or "nan"))
    names = "path", "label", "attack", "domain", "subject", "video"
    rows = zip(*map(table.get_column, names), strict=True)
    samples = (
        Sample(Path(path or str(index)), label == "live", attack, domain, subject, video)
        for index, (path, label, attack, domain, subject, video) in enumerate(rows)
    )
    return [*zip(samples, scores, strict=True)]


def _index_keys(keys: Iterable[Hashable]) -> list[str]:
    """Replaces each key with its index among the distinct keys. An empty string stays empty."""
    numbers: dict[Hashable, str] = {}
    return [numbers.setdefault(key, str(len(numbers))) if key else "" for key in keys]


def format_anonymized_scores(scored_samples: ScoredSamples) -> str:
    """Returns a score file with no path, and with numbers for videos, subjects and domains."""
    samples = [sample for sample, _ in scored_samples]
    columns: dict[str, Sequence[str | float]] = {
        "label": ["live" if sample.live else "spoof" for sample in samples],
        "attack": [sample.attack for sample in samples],
        "video": _index_keys(map(get_clip_key, samples)),
        "subject": _index_keys(sample.subject for sample in samples),
        "domain": _index_keys(sample.domain for sample in samples),
        "score": [score for _, score in scored_samples],
    }
    return format_table([*columns], zip(*columns.values(), strict=True))

"""What a predictor answers."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

Box = tuple[int, int, int, int]  # left, top, width, height
Landmarks = tuple[tuple[float, float], ...]  # (x, y) of the eyes, nose tip and mouth corners
OPTIONAL_KEYS = ("error", "reason", "ignored")  # left out of JSON unless they are set
ADVICE = {  # for each reason of a `retry`
    "too_close": "The face fills the frame. Move back.",
    "too_small": "The face is too small. Move closer.",
    "cut_off": "The face is partly outside the frame. Centre it.",
    "turned": "The face is not upright. Turn the camera.",
    "too_dark": "The image is too dark. Add light.",
    "too_bright": "The image is too bright. Turn away from the light.",
    "blurred": "The face shows too little detail. Clean the lens, and hold still.",
    "low_resolution": "The image has too few pixels for a close face. Move back, or send more.",
    "scene_hidden": "An overlay or a border hides the scene. Send the camera's whole picture.",
    "background_blurred": "The background is blurred. Turn off the portrait or blur effect.",
    "no_color": "The image has no colour. Use a colour camera, with no filter.",
    "occluded": "The eyes and the mouth are covered. Remove the dark glasses or the mask.",
    "several_faces": "Another face in view is not live. Show one face only.",
    "too_short": "The clip breaks off, or shows a face too briefly. Record it again.",
    "frozen": "The picture is not changing. Check the camera.",
    "too_slow": "Frames are judged too slowly. Show fewer faces, or use a faster link or model.",
}


@dataclass(frozen=True)
class ScoredFace:
    """One face in one frame. It is true only if it is live."""

    box: Box  # inside the upright frame
    score: float | None  # the live-minus-spoof logit; None for a given box that holds no face
    label: str  # live or spoof; retry if its quality is too low; no_face for such a box
    frame: int = 0
    reason: str | None = None  # of a retry
    ignored: bool = False  # whether it has no effect on the prediction's label
    landmarks: Landmarks | None = None  # the image's left first; None if the detector gives none

    def __bool__(self) -> bool:
        return self.label == "live"


@dataclass(frozen=True)
class Prediction:
    """The decision on one photo or clip. It is true only if it is live."""

    path: str | None  # None for an image in memory
    label: str  # live, spoof, retry, no_face or error
    score: float | None = None
    faces: list[ScoredFace] = field(default_factory=list)  # by frame, largest first; or as `boxes`
    error: str | None = None
    reason: str | None = None  # of a retry
    threshold: float | None = None  # the lowest live score
    model: str | None = None  # the model's name
    model_id: str | None = None  # a digest of its weights and preprocessing

    @property
    def live(self) -> bool:
        return self.label == "live"

    def __bool__(self) -> bool:
        return self.live

    def to_dict(self) -> dict[str, Any]:
        """What `fastk predict --json` prints."""
        return asdict(self, dict_factory=_drop_unset_keys)


def _drop_unset_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value or key not in OPTIONAL_KEYS}


class _HasNoTruthValue:
    def __bool__(self) -> NoReturn:
        raise TypeError(
            "Several predictions are neither true nor false. Use all(predictions) to require that "
            "every one is live, or len(predictions) to count them."
        )


class Predictions(_HasNoTruthValue, list[Prediction]):
    """A list that refuses `bool()`, so that `if predictor([photo]):` lets no attack in."""


class PredictionStream(_HasNoTruthValue, Iterator[Prediction]):
    """An iterator that refuses `bool()`."""

    def __init__(self, predictions: Iterator[Prediction]) -> None:
        self._predictions = predictions

    def __next__(self) -> Prediction:
        return next(self._predictions)


def get_class_name(is_live: bool) -> str:
    return "live" if is_live else "spoof"

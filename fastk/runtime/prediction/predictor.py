"""From photos and videos to decisions."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import cv2
import numpy as np

from fastk.errors import UserError
from fastk.runtime.faces.detectors import WholeImage
from fastk.runtime.loading import open_model
from fastk.runtime.modalities import DEPTH, INFRARED, parse_modalities
from fastk.runtime.model import Model
from fastk.runtime.prediction.decision import CaptureScores
from fastk.runtime.prediction.drawing import draw_prediction
from fastk.runtime.prediction.predictions import Prediction, Predictions, PredictionStream
from fastk.runtime.prediction.scoring import BatchScorer
from fastk.runtime.prediction.selection import FaceSelection
from fastk.runtime.prediction.sources import (
    CaptureSource,
    InvalidSource,
    Source,
    SourceWithPlanes,
    convert_plane,
    expand_sources,
    is_single_source,
)
from fastk.runtime.thresholds import OperatingPoint


def _select_modalities(model: Model, requested: object, threshold: float | None) -> tuple[str, ...]:
    if requested is None:
        return model.modalities
    modalities = parse_modalities(requested, "modalities")
    if not {*modalities} <= {*model.modalities}:
        raise UserError(f"modalities is {requested}, but the model reads {[*model.modalities]}.")
    if modalities != model.modalities and threshold is None:
        raise UserError(
            f"The model's threshold is for {'+'.join(model.modalities)}. Give a threshold for "
            f"{'+'.join(modalities)}: training reports one for each of protocol.test_modalities."
        )
    return modalities


class Predictor:
    """Judges photos and videos, with the crop, captioner and threshold of `model`.

    Args:
        model: A run or export directory, "pretrained/default", or what `fastk.load` returns.
        threshold: Replaces the model's own.
        apcer: Sets the threshold so that this fraction of validation attacks is accepted.
        bpcer: Sets it so that this fraction of live validation faces is rejected.
        overrides: Config keys to change, as `--cfg-options` does.
        roi: Left, top, width and height, as fractions of the frame. A face whose centre is outside
            it is ignored.
        face_policy: With "all", every face that a recogniser could use must be live. With
            "largest", only `faces[0]` decides, so recognise no other.
        device: "cpu", "cuda" or "cuda:N". By default an export uses the CPU, and a run a GPU if
            there is one.
        modalities: Those of the model's that every source has; by default all. Fewer need a
            `threshold`, since the model's own is for all.
    """

    def __init__(
        self,
        model: Any,
        threshold: float | None = None,
        apcer: float | None = None,
        bpcer: float | None = None,
        overrides: Mapping[str, Any] | None = None,
        roi: Sequence[float] | None = None,
        face_policy: str = "all",
        device: str | None = None,
        modalities: Sequence[str] | None = None,
    ) -> None:
        point = OperatingPoint(threshold, apcer, bpcer)
        self.face_selection = FaceSelection().replace_options(roi, face_policy)
        self._overrides = overrides = dict(overrides or {})
        if device is not None:
            overrides["device"] = str(device)
        if isinstance(model, str | PathLike):
            self.model = open_model(model, overrides)
        else:
            self._overrides = {**model.overrides, **self._overrides}
            self.model = model.open_model(overrides)
        point.apply_to(self.model)
        self.modalities = _select_modalities(self.model, modalities, threshold)
        self.batch_scorer = BatchScorer(self.model, False, self.face_selection, self.modalities)
        if failure := self.model.failure:
            warnings.warn(f"{model}: {failure}", stacklevel=2)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the model's location, since inference sessions cannot be pickled."""
        settings = self._overrides, self.face_selection.roi, self.face_selection.face_policy
        return type(self), (
            self.model.location,
            self.threshold,
            None,
            None,
            *settings,
            None,
            self.modalities,
        )

    @property
    def threshold(self) -> float:
        """A face is live from this score up."""
        return self.model.threshold

    @property
    def model_id(self) -> str:
        """A digest of the weights and the preprocessing, which a new threshold does not change."""
        return self.model.model_id

    def __call__(
        self,
        source: Source | Iterable[Source],
        channels: str | None = None,
        boxes: Any = None,
        depth: Source | None = None,
        ir: Source | None = None,
    ) -> Any:
        """Returns a `Prediction` for one source, and a list for a directory or several sources.

        Args:
            source: A path, a file's bytes, a binary file object, an array or a PIL image.
            channels: "rgb" or "bgr", for an array, which is uint8 [height, width, 3].
            boxes: The faces to judge in one upright image, each (left, top, width, height) in
                pixels, from another detector. `faces` follows their order.
            depth: For a model that reads it: the same view as one source, at any resolution. An
                array is [height, width], in any unit, with 0 for holes.
            ir: The same, for infrared.
        """
        given_planes = {DEPTH: depth, INFRARED: ir}
        planes = {name: data for name, data in given_planes.items() if data is not None}
        if planes and not is_single_source(source):
            raise UserError("depth and ir apply to one source, not to a list or a directory.")
        self.check_planes(planes)
        if not is_single_source(source):
            if boxes is not None:
                raise UserError("boxes apply to one image, but source is a list or a directory.")
            return Predictions(self.stream(source, channels))
        selection = self.create_selection(boxes=boxes)
        (capture_source,) = expand_sources(source, channels)
        converted = {name: convert_plane(name, data) for name, data in planes.items()}
        inputs = SourceWithPlanes(capture_source, converted)
        return self.build_prediction(self.batch_scorer.score_source(inputs, selection=selection))

    def check_planes(self, names: Collection[str], caller: str = "This call") -> None:
        """Raises unless `names` are the predictor's modalities other than RGB."""
        expected = self.modalities[1:]
        if unread_names := [name for name in names if name not in expected]:
            raise UserError(
                f"{unread_names[0]} was given, but the predictor reads {'+'.join(self.modalities)}."
            )
        if missing_names := [name for name in expected if name not in names]:
            raise UserError(
                f"{caller} gives no {missing_names[0]}, which the model reads. To judge without "
                "it, set the predictor's modalities and a threshold for them."
            )

    def create_selection(
        self, roi: Any = None, face_policy: Any = None, boxes: Any = None
    ) -> FaceSelection:
        """Returns `face_selection` with the options of one call or request."""
        if boxes is not None and self.batch_scorer.cropper.finder.factory is WholeImage:
            raise UserError(
                "boxes need a face detector, but this model's is WholeImage: it takes images that "
                "are already face crops. Crop each face as its training data was cropped."
            )
        return self.face_selection.replace_options(roi, face_policy, boxes)

    def build_prediction(self, scores: CaptureScores) -> Prediction:
        prediction = scores.decide(self.threshold)
        return replace(prediction, model=self.model.name, model_id=self.model_id)

    def stream(
        self, sources: Source | Iterable[Source], channels: str | None = None
    ) -> PredictionStream:
        """Predictions in order, with only a few files in memory at a time."""
        self.check_planes(())
        return self.predict_sources(expand_sources(sources, channels))

    def predict_sources(self, sources: Iterable[CaptureSource]) -> PredictionStream:
        """As `stream`, for sources that are already expanded, and so may have planes."""
        return PredictionStream(map(self.build_prediction, self.batch_scorer(sources)))

    def draw(
        self, source: Source, prediction: Prediction, channels: str | None = None
    ) -> np.ndarray:
        """A copy with boxes and scores, in RGB or as `channels`. A video gives a contact sheet."""
        (capture_source,) = expand_sources(source, channels)
        if isinstance(capture_source, InvalidSource):
            raise UserError(f"source is {capture_source.name}; expected an image or a video.")
        drawn = draw_prediction(capture_source, prediction)
        return cv2.cvtColor(drawn, cv2.COLOR_RGB2BGR) if channels == "bgr" else drawn

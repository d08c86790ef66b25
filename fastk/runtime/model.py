"""What the runtime needs of a model. An export and a torch run both provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fastk.runtime.common.hashing import hash_values
from fastk.runtime.faces.cropper import FaceCropper
from fastk.runtime.faces.inputs import Crop, Inputs
from fastk.runtime.modalities import RGB

MODEL_ID_LENGTH = 16  # hexadecimal digits
ScoreCrops = Callable[[Sequence[Crop]], np.ndarray]


class Scorer(Protocol):
    """A network, as a function from a batch of faces to their scores."""

    @property
    def input_sizes(self) -> Mapping[str, int]:
        """The inputs that it loads from each crop: by name, the side in pixels."""

    @property
    def batch_size(self) -> int:
        """The number of crops that it scores most efficiently."""

    def __call__(self, crops: Sequence[Crop], captions: Sequence[str] | None) -> np.ndarray:
        """Returns the live-minus-spoof logits, [crops]. `captions` has one for each crop."""


class Model(ABC):
    """A scorer with the preprocessing and the threshold that it was trained with.

    Attributes:
        name: As predictions show it.
        location: The path or config name that opens it again from any working directory.
        config: Has at least `protocol.crop`, `caption_view` and `limits`.
        size: The side of the main input, in pixels.
        branch_inputs: The inputs of its branches.
        modalities: "rgb", and then any other modality that it reads.
        selection: Where `threshold` came from.
        threshold_notes: What replaced the stored threshold, if anything did.
        failure: A warning that it is no better than chance.
    """

    name: str
    location: Path
    config: dict[str, Any]
    size: int
    branch_inputs: Inputs
    modalities: tuple[str, ...] = (RGB,)
    threshold: float
    selection: str
    threshold_notes: Sequence[str] = ()
    failure: str | None = None

    @abstractmethod
    def create_scorer(self, cache: bool = False) -> Scorer:
        """With `cache`, a run stores and reuses the outputs of its frozen components."""

    @abstractmethod
    def create_texture_scorer(self) -> ScoreCrops | None:
        """For a pretrained detector, returns a thread-safe scorer that omits the scene term."""

    @property
    @abstractmethod
    def validation_scores(self) -> Path | None:
        """The score file of its validation data, if it had any."""

    @abstractmethod
    def hash_network(self) -> str:
        """Returns a digest of the weights and the branches' crops."""

    @cached_property
    def model_id(self) -> str:
        """A digest of the weights, the crops and the face detector's settings."""
        crop = self.config["protocol"]["crop"]
        detector = {key: value for key, value in crop["detector"].items() if key != "file"}
        return hash_values(self.hash_network(), {**crop, "detector": detector})[:MODEL_ID_LENGTH]

    def create_cropper(self) -> FaceCropper:
        return FaceCropper.from_config(
            self.config, self.size, self.branch_inputs, plane_names=self.modalities[1:]
        )

    def caption_crops(self, crops: Sequence[Crop], cache: bool = True) -> list[str] | None:
        """Returns one caption for each crop, or None if the model reads no captions."""
        return None

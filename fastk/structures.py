"""The records that are passed between data, models and evaluation."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from fastk.runtime.datasets.samples import DatasetAnnotations as DatasetAnnotations
from fastk.runtime.datasets.samples import PlaneSource as PlaneSource
from fastk.runtime.datasets.samples import Sample as Sample
from fastk.runtime.modalities import MODALITIES as MODALITIES
from fastk.runtime.modalities import PIXEL_TARGET as PIXEL_TARGET
from fastk.runtime.modalities import RGB as RGB

if TYPE_CHECKING:
    from torch import Tensor

ATTACKS = ("", "print", "replay", "mask")  # the species of the lowest values of `Batch.attacks`
PIXEL_MAP = "pixel_map"  # in `Features.made`: a head's map [B, 1, h, w], in which 1 is live
MEAN_TARGET = "mean"  # the key of the mean over several targets or folds, in the results' `targets`


class Note(str):
    """A sentence about a result. Code checks its `kind`, and never parses the text."""

    kind = ""

    @classmethod
    def from_text(cls, kind: str, text: str) -> Note:
        note = cls(text)
        note.kind = kind
        return note


@dataclass(frozen=True)
class Batch:
    """The model's input. Its shapes are the same at every step, so that a step can be captured.

    Attributes:
        images: [views, B, 3, H, W] in 0..1. If `depth` is not 0, they are [views, B, ...]: the
            cached output of that many backbone segments.
        depth: How many backbone segments the engine has already run.
        captions: [B, L] tokens, if a component reads "captions".
        text: By prompt, the cached text feature of each image, [B, D].
        constant_text: By prompt, the cached text feature of a prompt that reads nothing.
        branches: By branch, its crops [B, 3, H, W] in 0..1, or its cached feature [B, width].
        labels: [B], of the first view; 1 is live. This and the later fields are None outside
            training.
        view_labels: [views, B]. Views differ only if an augmentation relabels them.
        attacks: [B], of the first view: an index into `attack_names`. 0 is live, or an attack
            with no name.
        domains: [B], from 0 to `num_domains - 1`, in the alphabetical order of their names.
        step: The step's number, as a tensor with no dimensions.
        progress: The completed fraction of the step's stage, also with no dimensions.
        unlabeled: B images of `protocol.unlabeled`, as a batch with no labels.
        attack_names: `ATTACKS`, then the other training species in alphabetical order.
        planes: By name, each modality other than RGB, and in training the "pixel_target" if a loss
            reads it: [views, B, 1, H, W] in 0..1. An absent one is zeros.
        present: For each of `planes`, whether each image has it: bool [B].
    """

    images: Tensor
    depth: int = 0
    captions: Tensor | None = None
    text: dict[str, Tensor] = field(default_factory=dict)
    constant_text: dict[str, Tensor] = field(default_factory=dict)
    branches: dict[str, Tensor] = field(default_factory=dict)
    labels: Tensor | None = None
    view_labels: Tensor | None = None
    attacks: Tensor | None = None
    domains: Tensor | None = None
    step: Tensor | None = None
    progress: Tensor | None = None
    unlabeled: Batch | None = None
    attack_names: tuple[str, ...] = ATTACKS
    planes: dict[str, Tensor] = field(default_factory=dict)
    present: dict[str, Tensor] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, Tensor]:
        """`images` as "rgb", and each of `planes`."""
        return {RGB: self.images, **self.planes}

    def select(self, rows: slice | Tensor) -> Batch:
        """Returns a batch of only the images in `rows`: a slice, indices or a mask."""
        changes: dict[str, Any] = {
            key: {name: tensor[rows] for name, tensor in getattr(self, key).items()}
            for key in ("text", "branches", "present")
        }
        changes["planes"] = {name: plane[:, rows] for name, plane in self.planes.items()}
        for name in ("images", "view_labels"):  # [views, B, ...]
            if (value := getattr(self, name)) is not None:
                changes[name] = value[:, rows]
        for name in ("captions", "labels", "attacks", "domains"):
            if (value := getattr(self, name)) is not None:
                changes[name] = value[rows]
        if self.unlabeled:
            changes["unlabeled"] = self.unlabeled.select(rows)
        return replace(self, **changes)

    def require(self, name: str) -> Tensor:
        """Returns the optional field `name`, or raises ValueError if it is None."""
        if (value := getattr(self, name)) is None:
            raise ValueError(f"A component needs batch.{name}, and this batch has none.")
        return value


@dataclass(frozen=True)
class Prompt:
    """Input to the text encoder. The leading dimensions of the two fields broadcast."""

    tokens: Tensor  # [..., L], from SOS to EOS and then padding
    context: Tensor | None = None  # [..., M, W], replaces the embeddings of tokens 1 to M


@dataclass
class Features:
    """The outputs of one forward pass. Prompts, the head and the losses read from it.

    Attributes:
        views: [views, B, D], the pooled feature of every view.
        tokens: [B, N, W], the first view's last tokens, if a component reads "tokens".
        blocks: By index, the first view's output of each block that a component reads, as
            "blocks.2" or "blocks.-1": tokens [B, N, W], or a CNN's feature maps [B, C, H, W].
        text: By prompt, its text feature: [B, D], or [2, sentences, D] for each class.
        made: By name, the tensors that a component lists in `makes`.
        branches: By name, the pooled feature of each of the model's `branches`, [B, width].
        present: In a model with several modalities, whether the backbone received each: bool [B].
        logits: [B, 2], of the first view: spoof, live. Only losses can read them.
        view_logits: [views, B, 2], if a loss reads "view_logits".
        unlabeled: The features of `Batch.unlabeled`, if a loss reads "unlabeled".
    """

    views: Tensor
    tokens: Tensor | None = None
    blocks: dict[int, Tensor] = field(default_factory=dict)
    text: dict[str, Tensor] = field(default_factory=dict)
    made: dict[str, Tensor] = field(default_factory=dict)
    branches: dict[str, Tensor] = field(default_factory=dict)
    present: dict[str, Tensor] = field(default_factory=dict)
    logits: Tensor = field(init=False, repr=False)
    view_logits: Tensor = field(init=False, repr=False)
    unlabeled: Features = field(init=False, repr=False)

    @property
    def image(self) -> Tensor:
        """The first view's pooled feature, [B, D]."""
        return self.views[0]

    @property
    def scores(self) -> Tensor:
        """The live-minus-spoof logit, [B]."""
        return self.logits[:, 1] - self.logits[:, 0]

"""Face crops as a torch Dataset, for custom training loops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Dataset

from fastk.data.dataset import PreparedSet
from fastk.data.views import to_float


class FaceDataset(Dataset[dict[str, Any]]):
    """One item for each face crop, without augmentation.

    An item is a dict of `image` ([3, H, W] in 0..1), `label` (1 is live), `domain` (an index into
    `self.domains`), `attack`, `subject`, `path`, `frame`, and `caption` if captions were asked for.
    Each of `plane_names` adds [1, H, W] under its name, and a mask such as `depth_present`.
    """

    def __init__(
        self,
        prepared: PreparedSet,
        training_domains: Sequence[str],
        plane_names: Sequence[str] = (),
    ) -> None:
        self.prepared, self.plane_names = prepared, plane_names
        other_domains = {sample.domain for sample in prepared.samples} - {*training_domains}
        self.domains = [*training_domains, *sorted(other_domains)]

    def __len__(self) -> int:
        return len(self.prepared.crops)

    def __getitem__(self, index: int) -> dict[str, Any]:
        crop = self.prepared.crops[index]
        sample = self.prepared.samples[self.prepared.sample_indices[index]]
        image, *planes = (
            to_float(torch.tensor(x)) for x in crop.load_with_planes(self.plane_names)
        )
        item = {
            "image": image,
            "label": int(sample.live),
            "domain": self.domains.index(sample.domain),
            "attack": sample.attack,
            "subject": sample.subject,
            "path": str(sample.path),
            "frame": crop.frame,
        }
        for name, plane in zip(self.plane_names, planes, strict=True):
            item |= {name: plane, f"{name}_present": name in crop.planes}
        if self.prepared.captions:
            item["caption"] = self.prepared.captions[index]
        return item

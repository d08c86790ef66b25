"""Crops the faces of a run's misclassified samples again, from the data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fastk.data.file_cropper import FileCropper
from fastk.data.splits.protocol import Protocol
from fastk.data.splits.sources import read_datasets
from fastk.reporting.page.errors import Misclassification
from fastk.reporting.runs import RunRecord
from fastk.runtime.common.construction import construct_from_options
from fastk.structures import DatasetAnnotations

CROP_SIZE = 224


class FaceReader:
    """Reads faces. `data_root` is the directory of the public datasets, if they have moved."""

    def __init__(self, data_root: str | None = None) -> None:
        self.data_root = Path(data_root).expanduser().absolute() if data_root else None
        self._annotations: dict[str, dict[Path, DatasetAnnotations]] = {}

    def _resolve_path(self, path: Path, run: RunRecord) -> Path:
        original_root = run.config["data_root"]
        if self.data_root and path.is_relative_to(original_root):
            return self.data_root / path.relative_to(original_root)
        return path

    def _load_annotations(
        self, protocol: Protocol, data_root: str
    ) -> dict[Path, DatasetAnnotations]:
        key = repr([data_root, protocol.datasets])
        if key not in self._annotations:
            samples, _ = read_datasets(protocol.datasets, data_root)
            self._annotations[key] = {
                sample.path: sample.shipped for sample in samples if sample.shipped
            }
        return self._annotations[key]

    def load_faces(
        self, run: RunRecord, errors: Sequence[Misclassification]
    ) -> list[np.ndarray | None]:
        """Returns each error's face as RGB uint8, [CROP_SIZE, CROP_SIZE, 3], or None."""
        protocol: Protocol = construct_from_options(Protocol, run.config["protocol"])
        data_root = str(self.data_root or run.config["data_root"])
        annotations = self._load_annotations(protocol, data_root)
        paths = [self._resolve_path(error.path, run) for error in errors]
        backbone_crop = run.config["model"]["backbone"].get("crop")
        config = {"protocol": {"crop": protocol.crop}}  # only the main input is shown
        cropper = FileCropper.from_config(config, CROP_SIZE, crop_overrides=backbone_crop)
        files = cropper.crop_files(dict.fromkeys(paths, protocol.test_frames), annotations)
        listed_paths, faces = run.samples.csv_table.get_column("path"), []
        for error, path in zip(errors, paths, strict=True):
            # With protocol.per_frame, a video has consecutive rows, one for each frame.
            frame_index = error.row_index - listed_paths.index(listed_paths[error.row_index])
            crops = files[path].requested_crops
            faces.append(crops[frame_index].image if frame_index < len(crops) else None)
        return faces

"""From files to cached face crops."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from fastk.cache.keys import hash_code
from fastk.cache.storage import Cache, hash_file_cached, to_bytes
from fastk.data.annotated_boxes import BoxAnnotations
from fastk.data.detectors import open_detector_cache
from fastk.data.frame_search import crop_nearest_faces
from fastk.data.hdf5 import Hdf5Reader
from fastk.data.media_files import Media, has_frames, open_media, try_files
from fastk.data.npz import NpzReader
from fastk.data.planes import process_plane, read_planes
from fastk.errors import UserError
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.datasets.unreadable import create_unreadable_error, exceeds_failure_limit
from fastk.runtime.faces.cropper import FaceCropper
from fastk.runtime.faces.detectors import Face
from fastk.runtime.faces.geometry import crop_center, find_content_window
from fastk.runtime.faces.inputs import MAIN_INPUT, Crop, InputSpec, hash_inputs, list_planes
from fastk.runtime.faces.overlays import Picture, extract_picture
from fastk.runtime.faces.planes import FaceRegion, crop_plane, crop_unregistered_plane
from fastk.runtime.faces.quality import measure_quality
from fastk.runtime.faces.spectrum import compute_face_spectrum
from fastk.runtime.faces.visibility import measure_color
from fastk.runtime.media.images import ImageReader, UnreadableError
from fastk.runtime.media.packets import index_packets
from fastk.runtime.media.planes import open_plane
from fastk.runtime.media.video import VideoReader
from fastk.structures import DatasetAnnotations, PlaneSource

NO_ANNOTATIONS = DatasetAnnotations()


@dataclass(frozen=True)
class CroppedFace:
    arrays: dict[str, np.ndarray]  # each named input, and the quality
    region: FaceRegion


FrameCropper = Callable[[np.ndarray], CroppedFace | None]
FrameResult = tuple[CroppedFace | None, int, str]  # with the frame index and the fallback


@dataclass(frozen=True)
class Frames:
    """Selects `count` frames of a video of N: start + floor(i N / count), for i below count.

    With `span`, N is at most that many frames.
    """

    count: int
    start: int = 0
    span: int | None = None

    def __post_init__(self) -> None:
        if self.count < 1 or self.start < 0:
            raise UserError(f"Frames need count >= 1 and start >= 0, not {self}.")
        if self.span is not None and self.span < 1:
            raise UserError(f"Frames need span >= 1 or None, not {self}.")

    def limit_length(self, frame_count: int) -> int:
        """Returns N for a video of `frame_count` frames."""
        return min(frame_count, self.span or frame_count)


@dataclass(frozen=True, slots=True)
class CroppedFile:
    """The crops of one image or video."""

    content: str  # the file's digest
    requested_crops: list[Crop]  # one for each requested frame; empty if no frame shows a face
    error: str = ""  # the file and the reason, if it cannot be read

    @property
    def crops(self) -> list[Crop]:
        """The crops, without the repeated frames of a short video."""
        return list({crop.frame: crop for crop in self.requested_crops}.values())


class FileCropper(FaceCropper):
    """Crops the largest face of each requested frame, or of the nearest frame that shows one.

    If no frame shows a face, the dataset's own box is used. Datasets that consist of face crops
    need no detector.
    """

    @cached_property
    def cache(self) -> Cache:
        code = hash_code(
            FileCropper,
            crop_nearest_faces,
            InputSpec,
            BoxAnnotations,
            crop_center,
            measure_quality,
            measure_color,
            extract_picture,
            compute_face_spectrum,
            ImageReader,
            VideoReader,
            index_packets,
            Hdf5Reader,
            NpzReader,
            open_plane,
            read_planes,
            crop_plane,
        )
        inputs = [repr(item) for item in self.inputs.items()]
        settings = (
            inputs,
            self.settings.no_face,
            self.settings.remove_overlays,
            self.limit_names,
        )
        return open_detector_cache(self.finder, "crops", code, *settings)

    def crop_files(
        self,
        frames_by_path: Mapping[Path, Frames],
        annotations: Mapping[Path, DatasetAnnotations] | None = None,
        planes: Mapping[Path, Sequence[PlaneSource]] | None = None,
    ) -> dict[Path, CroppedFile]:
        """Crops files in parallel.

        Args:
            frames_by_path: The frames to select from each file. An image has one frame.
            annotations: The annotations of the files that belong to a public dataset.
            planes: The planes of the files that have any.

        Returns:
            The result for each file. An unreadable file has an `error` and no crops.

        Raises:
            UserError: If the unreadable files exceed the failure limit, or a plane is unreadable.
        """

        def crop_path(path: Path) -> CroppedFile:
            file_annotations = (annotations or {}).get(path, NO_ANNOTATIONS)
            file_planes = (planes or {}).get(path, ())
            return self.crop_file(path, frames_by_path[path], file_annotations, file_planes)

        self.cache  # noqa: B018 (before the threads start, so that they share one)
        files = [
            CroppedFile("", [], str(result)) if isinstance(result, UnreadableError) else result
            for result in try_files(crop_path, [*frames_by_path], "Cropping")
        ]
        errors = [file.error for file in files if file.error]
        if exceeds_failure_limit(len(errors), len(files)):
            raise create_unreadable_error(errors, len(files))
        return dict(zip(frames_by_path, files, strict=True))

    def crop_file(
        self,
        path: Path,
        frames: Frames,
        annotations: DatasetAnnotations = NO_ANNOTATIONS,
        planes: Sequence[PlaneSource] = (),
    ) -> CroppedFile:
        """Crops `frames` of one file, and of those of its `planes` that the model reads.

        Raises `UnreadableError` if the file cannot be read, and `UserError` if a plane cannot.
        """
        content = hash_file_cached(path)
        planes = [plane for plane in planes if plane.name in self.plane_names]
        selected_frames = frames if has_frames(path) else Frames(1)
        crops = self._crop_cached(path, content, selected_frames, annotations, planes)
        later_frames = annotations.later_frames[: frames.count - 1]
        for frame_index, frame_path in enumerate(later_frames, start=1):
            frame_planes = [
                replace(plane, path=plane.later_frames[frame_index - 1]) for plane in planes
            ]
            try:
                frame_crops = self._crop_cached(
                    frame_path, hash_file_cached(frame_path), Frames(1), annotations, frame_planes
                )
            except UnreadableError as error:
                raise UnreadableError(f"in its frame {frame_path.name}, {error}") from None
            crops += [replace(crop, path=path, frame=frame_index) for crop in frame_crops]
        return CroppedFile(content, crops)

    def _crop_cached(
        self,
        path: Path,
        content: str,
        frames: Frames,
        annotations: DatasetAnnotations,
        planes: Sequence[PlaneSource],
    ) -> list[Crop]:
        boxes = annotations.boxes and (hash_file_cached(annotations.boxes[0]), annotations.boxes[1])
        plane_keys = [
            [
                plane.name,
                process_plane(hash_file_cached, plane, path),
                plane.channel,
                plane.registered,
            ]
            for plane in planes
        ]
        plane_content = hash_values(plane_keys) if planes else ""
        # One cache entry for each position, so that protocols can reuse each other's crops.
        keys = {
            fraction: hash_values(
                [content, frames.start, frames.span, str(fraction), annotations.framing, boxes],
                plane_content,
            )
            for fraction in (Fraction(i, frames.count) for i in range(frames.count))
        }
        entries = ((key, self.cache.get(key)) for key in keys.values())
        headers = {key: entry and json.loads(entry["header"].tobytes()) for key, entry in entries}
        if missing := {fraction: key for fraction, key in keys.items() if not headers[key]}:
            media = open_media(path)
            # Counting a video's frames is slow, and the first position does not need it.
            frame_indices = [
                frames.start + (int(fraction * frames.limit_length(len(media))) if fraction else 0)
                for fraction in missing
            ]
            results = self._crop_frames(media, frame_indices, annotations)
            faces = [(frame, face) for face, frame, _ in results if face]
            for plane in planes:
                process_plane(partial(self._add_plane, plane, media, faces), plane, path)
            for key, (face, frame, fallback) in zip(missing.values(), results, strict=True):
                arrays = face.arrays if face else {}
                digest = hash_inputs(arrays) if arrays else ""
                headers[key] = {"content": digest, "frame": str(frame), "fallback": fallback}
                self.cache.put(key, header=to_bytes(json.dumps(headers[key])), **arrays)
        crops = []
        plane_names = list_planes({plane.name for plane in planes})
        for key, header in headers.items():
            if header and header["content"]:
                load = partial(self.cache.require_entry, key)
                frame, fallback = int(header["frame"]), header["fallback"]
                crops.append(
                    Crop(
                        load,
                        header["content"],
                        path,
                        frame,
                        fallback,
                        MAIN_INPUT,
                        plane_names,
                        plane_content,
                    )
                )
        return crops

    def _add_plane(
        self, source: PlaneSource, media: Media, faces: Sequence[tuple[int, CroppedFace]], _: Path
    ) -> None:
        """Adds the input `source.name` to each of `faces`, given with its frame of `media`."""
        size = self.inputs[source.name].size
        planes = read_planes(source, media, {frame for frame, _ in faces})
        for frame, face in faces:
            face.arrays[source.name] = (
                crop_plane(source.name, planes[frame], face.region)
                if source.registered
                else crop_unregistered_plane(source.name, planes[frame], size)
            )

    def _crop_whole_frame(self, framing: str, image: np.ndarray) -> CroppedFace:
        """Crops a frame that needs no detector. `framing` is "masked", "crop" or "centre"."""
        height, width = image.shape[:2]
        size = self.inputs[MAIN_INPUT].size
        window = slice(0, height), slice(0, width)
        if framing == "masked":
            window = find_content_window(image)
        region = FaceRegion.from_window(image.shape, window, size)
        if framing == "centre":
            region = replace(region, crop=partial(crop_center, size=size))
        arrays = self.crop_inputs(image, Face(np.array([0, 0, width, height])))
        return CroppedFace(arrays | {MAIN_INPUT: region.crop(image)}, region)

    def _crop_face(self, image: np.ndarray, picture: Picture, face: Face) -> CroppedFace:
        arrays = self.crop_inputs(picture.image, face, picture.window_area)
        return CroppedFace(arrays, self.locate_face(image, picture, face))

    def _crop_largest_face(self, image: np.ndarray) -> CroppedFace | None:
        picture = self.get_picture(image)
        faces = self.finder(picture.image)
        return self._crop_face(image, picture, faces[0]) if faces else None

    def _crop_frames(
        self, media: Media, frame_indices: list[int], annotations: DatasetAnnotations
    ) -> list[FrameResult]:
        crop_frame: FrameCropper = self._crop_largest_face
        if annotations.framing != "scene":
            crop_frame = partial(self._crop_whole_frame, annotations.framing)
        return [
            (face, index, "") if face else self._crop_with_fallback(media, index, annotations)
            for index, face in crop_nearest_faces(media, frame_indices, crop_frame)
        ]

    def _crop_with_fallback(
        self, media: Media, index: int, annotations: DatasetAnnotations
    ) -> FrameResult:
        if annotations.boxes:
            boxes = BoxAnnotations(*annotations.boxes)
            nearest = sorted(boxes.points, key=lambda i: abs(i - index))[:1]
            for frame, image in media.read_frames(nearest):
                if face := boxes.estimate_face(frame, image):
                    return self._crop_face(image, Picture(image), face), frame, "box"
        if self.settings.no_face == "reject":
            return None, index, ""
        image = dict(media.read_frames({index}))[index]
        return self._crop_whole_frame("centre", image), index, "centre"

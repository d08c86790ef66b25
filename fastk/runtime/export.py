"""An export directory, run by ONNX Runtime."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastk.errors import UserError
from fastk.runtime.common.files import hash_file, verify_file
from fastk.runtime.common.hashing import hash_values
from fastk.runtime.common.progress import create_progress_bar
from fastk.runtime.export_settings import raise_damaged, read_settings
from fastk.runtime.faces.inputs import MAIN_INPUT, MEASUREMENT_RULES, BoxCrop, Crop, InputSpec
from fastk.runtime.hooks import Overrides
from fastk.runtime.model import Model, ScoreCrops
from fastk.runtime.model_files import YUNET
from fastk.runtime.onnx_sessions import open_session
from fastk.runtime.overrides import ConfigEditor

SETTINGS_FILE, GRAPH_FILE, VALIDATION_FILE = "export.json", "model.onnx", "validation.csv"
TEXTURE_GRAPH_FILE = "texture.onnx"
MAIN_GRAPH_INPUT, CAPTION_GRAPH_INPUT = "crops", "captions"
PRESENT_SUFFIX = "_present"  # of the graph's input that masks a plane, such as "depth_present"
Tokenizer = Callable[[Sequence[str], int], np.ndarray]  # (captions, length) -> [captions, length]


class OnnxScorer:
    """Scores crops with an ONNX file. A graph that reads captions needs `tokenize`."""

    batch_size = 8  # few images stay in a CPU's caches

    def __init__(
        self, file: Path, device: str | None = None, tokenize: Tokenizer | None = None
    ) -> None:
        try:
            self.session = open_session(file, device=device)
        except UserError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no narrower base class
            raise UserError(f"{file} cannot be loaded. Export it again: {error}") from None
        shapes = {node.name: node.shape for node in self.session.get_inputs()}
        sizes = {name: shape[1] for name, shape in shapes.items() if len(shape) > 1}
        self._plane_names = [
            name for name in sizes if name + PRESENT_SUFFIX in shapes.keys() - sizes
        ]
        self.caption_length: int | None = sizes.pop(CAPTION_GRAPH_INPUT, None)
        self.input_sizes = {
            MAIN_INPUT if name == MAIN_GRAPH_INPUT else name: size for name, size in sizes.items()
        }
        self._tokenize = tokenize

    def iterate_feeds(
        self, crops: Sequence[Crop], captions: Sequence[str] | None, batch_size: int
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yields the graph's inputs for each batch."""
        for start in range(0, len(crops), batch_size):
            rows = slice(start, start + batch_size)
            feed = {
                MAIN_GRAPH_INPUT if name == MAIN_INPUT else name: np.stack(
                    [crop.load_input(name) for crop in crops[rows]]
                )
                for name in self.input_sizes
                if name not in self._plane_names
            }
            for name in self._plane_names:
                feed[name] = np.stack([crop.load_with_planes([name])[1] for crop in crops[rows]])
                feed[name + PRESENT_SUFFIX] = np.array(
                    [name in crop.planes for crop in crops[rows]]
                )
            if self.caption_length and self._tokenize and captions:
                feed[CAPTION_GRAPH_INPUT] = self._tokenize(captions[rows], self.caption_length)
            yield feed

    def __call__(self, crops: Sequence[Crop], captions: Sequence[str] | None) -> np.ndarray:
        scores = []
        with create_progress_bar("Scoring", len(crops), "crop", delay=10) as bar:
            for feed in self.iterate_feeds(crops, captions, self.batch_size):
                scores.append(self.session.run(None, feed)[0])
                bar.update(len(scores[-1]))
        return np.concatenate(scores)


def is_export(path: str | Path) -> bool:
    return (Path(path).expanduser() / SETTINGS_FILE).is_file()


class Export(Model):
    """Opens an export, verifies its files, and applies `overrides` to its config.

    `settings` is the content of its export.json, if the caller has already read that.
    """

    def __init__(
        self,
        path: str | Path,
        overrides: Overrides = None,
        tokenize: Tokenizer | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        directory = Path(path).expanduser()
        self.location, self.name = directory.absolute(), directory.resolve().name
        settings_file = directory / SETTINGS_FILE
        self.settings = settings = settings or read_settings(settings_file)
        self.threshold, self.selection = settings["threshold"], settings["selection"]
        self.config, self.size = settings["config"], settings["size"]
        self.branch_inputs = {
            name: InputSpec(BoxCrop(scale, antialias), size)
            for name, (scale, size, antialias) in settings["boxes"].items()
        }
        for name, (rule_name, size) in settings["measurements"].items():
            self.branch_inputs[name] = InputSpec(MEASUREMENT_RULES[rule_name], size)
        self.modalities = tuple(settings.get("modalities", self.modalities))
        checksums = settings["sha256"]
        if settings["format"] > 1 and GRAPH_FILE not in checksums:
            raise_damaged(settings_file, f"its 'sha256' has no '{GRAPH_FILE}'")
        for name in checksums:
            verify_file(directory / Path(name).name, directory, checksums)
        self._complete_config(overrides or {})

        device = self.config["device"]
        self._device = device = None if device is None else str(device)
        self._scorer = OnnxScorer(directory / GRAPH_FILE, device, tokenize)
        sizes = {name: spec.size for name, spec in self.branch_inputs.items()}
        sizes |= dict.fromkeys((MAIN_INPUT, *self.modalities[1:]), self.size)
        if sizes != self._scorer.input_sizes:
            raise_damaged(
                settings_file,
                f"its 'size', 'boxes' and 'measurements' give the crop sizes {sizes} for "
                f"{'+'.join(self.modalities)}, and {GRAPH_FILE} takes {self._scorer.input_sizes}",
            )
        self.reads_captions = bool(self._scorer.caption_length)
        if self.reads_captions and not (tokenize and self.config["captioner"]):
            raise_damaged(settings_file, f"{GRAPH_FILE} reads captions, but it has no captioner")

    def _complete_config(self, overrides: Mapping[str, Any]) -> None:
        """Points the config at the files in the directory, and applies `overrides`."""
        detector = self.config["protocol"]["crop"]["detector"]
        if detector["type"] == "YuNet":
            detector["file"] = str(self.location / YUNET)
        supplied_paths = {}
        for key, name in self.settings["supply"].items():
            if key not in overrides and not (self.location / name).exists():
                raise UserError(
                    f"This export needs {name}, which was a local file. Copy it into "
                    f"{self.location}, or name it with --cfg-options {key}=PATH"
                )
            supplied_paths[key] = str(self.location / name)
        ConfigEditor().apply_overrides(self.config, {**supplied_paths, **overrides})

    @property
    def validation_scores(self) -> Path | None:
        file = self.location / VALIDATION_FILE
        return file if file.is_file() else None

    def hash_network(self) -> str:
        checksum = self.settings["sha256"].get(GRAPH_FILE) or hash_file(self.location / GRAPH_FILE)
        return hash_values(checksum, self.settings["boxes"], self.settings["measurements"])

    def create_scorer(self, cache: bool = False) -> OnnxScorer:
        return self._scorer

    def create_texture_scorer(self) -> ScoreCrops | None:
        if TEXTURE_GRAPH_FILE not in self.settings["sha256"]:
            return None
        return partial(OnnxScorer(self.location / TEXTURE_GRAPH_FILE, self._device), captions=None)

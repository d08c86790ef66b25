"""The Python API. The command line calls it. Each function imports only what it needs."""

from __future__ import annotations  # so that inspect.signature works without torch

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastk.config.loading import load_config, load_protocol
from fastk.config.overrides import apply_overrides
from fastk.data.splits.sources import read_dataset
from fastk.errors import UserError
from fastk.evaluation.saved_evaluation import EvaluationRecord
from fastk.model_evaluation.evaluate import (
    Result,
    evaluate_model,
    evaluate_protocol,
    extract_features,
)
from fastk.model_evaluation.stress import StressResult, run_stress_test
from fastk.runs.directory import RunDirectory
from fastk.runs.hub import push_run
from fastk.runs.loading import is_pretrained, open_directory, open_model, open_run
from fastk.runs.run_file import write_run_file
from fastk.runtime.calibration.calibrate import calibrate_model
from fastk.runtime.common.files import create_directory_atomically
from fastk.runtime.datasets.configs import make_dataset_config
from fastk.runtime.export import is_export
from fastk.runtime.prediction.selection import FaceSelection
from fastk.runtime.thresholds import OperatingPoint

if TYPE_CHECKING:
    from fastk.data.torch_dataset import FaceDataset
    from fastk.models.fas_model import FASModel
    from fastk.runs.saved_model import SavedModel
    from fastk.runs.saved_run import SavedRun

Location = str | Path
Overrides = Mapping[str, Any] | None


class Run:
    """A finished run or an export, from `fastk.train` or `fastk.load`.

    Its model is opened on first use. In every method, `data` is a directory or a manifest, and
    `live_label` names the number that means live if the manifest's labels are numbers.

    Attributes:
        path: The run's directory or file.
    """

    def __init__(
        self, path: Location, overrides: Overrides = None, point: OperatingPoint | None = None
    ) -> None:
        self.path = Path(path).expanduser()
        self.overrides = overrides or {}
        self._point = point

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def open_model(self, overrides: Overrides = None) -> SavedModel:
        """Loads a new model instance, with additional `overrides`. `Predictor` calls this."""
        return open_model(self.path, {**self.overrides, **(overrides or {})}, self._point)

    @cached_property
    def _saved_model(self) -> SavedModel:
        return self.open_model()

    @cached_property
    def results(self) -> dict[str, Any]:
        """The run's results.json. An export has only the key `data`."""
        if is_export(self.path) or is_pretrained(self.path):
            return self._saved_model.results
        return open_directory(self.path).read_results()

    @property
    def config(self) -> dict[str, Any]:
        """The whole config, with every component's defaults written out."""
        if self.results.get("kind") == "folds":
            return open_directory(self.path).read_config()
        return self._saved_model.config

    @property
    def threshold(self) -> float:
        """The minimum score of a live face."""
        return self._saved_model.threshold

    @property
    def model(self) -> FASModel:
        """The network, in eval mode: images [B, 3, H, W] in 0..1 -> logits [B, 2], spoof first."""
        return self._saved_model.model

    def evaluate(
        self,
        data: Location | None = None,
        live_label: str | None = None,
        split: str | None = None,
        protocol: str | None = None,
        overrides: Overrides = None,
        out: Location | None = None,
        roi: Sequence[float] | None = None,
        face_policy: str = "all",
    ) -> Result:
        """Does what `fastk test` does: by default on the run's target, or its validation data.

        Instead of `data`, `split` names a split of the run: "train", "validation" or "target".
        With `protocol`, that protocol's target is evaluated. `data` then replaces the protocol's
        datasets, and `overrides` changes its keys, as in `{"protocol.target": "door"}`.
        `out` is a new directory, for each file's score and report.html. `roi` and `face_policy`
        are those of `Predictor`, and apply to `data` with no `protocol`.
        """
        face_selection = FaceSelection().replace_options(roi, face_policy)
        if (options := face_selection.format_options()) and (data is None or protocol):
            raise UserError(f"{options} needs your own captures in --data, and no --protocol.")
        evaluate_data = partial(
            self._evaluate_data, data, live_label, split, protocol, overrides, face_selection
        )
        if out is None:
            return evaluate_data()

        from fastk.reporting.files import write_evaluation

        with create_directory_atomically(out, "--out") as directory:
            result = evaluate_data()
            if not result.decisions:
                raise UserError("--out needs captures to test on. Specify them with --data.")
            record = EvaluationRecord(
                self._saved_model.name,
                self._saved_model.model_id,
                result.name,
                result.metrics,
                result.notes,
                result.decisions,
                result.scores,
            )
            write_evaluation(record, directory)
        return result

    def _evaluate_data(
        self,
        data: Location | None,
        live_label: str | None,
        split: str | None,
        protocol: str | None,
        overrides: Overrides,
        face_selection: FaceSelection,
    ) -> Result:
        dataset = make_dataset_config(data, live_label)
        if not protocol:
            return evaluate_model(self._saved_model, dataset, split, face_selection)
        if split:
            raise UserError(f"Specify protocol={protocol!r} or split={split!r}; not both.")
        config = {"protocol": load_protocol(protocol) or {}}
        if dataset:
            config["protocol"] |= {"datasets": {"data": dataset}}
        apply_overrides(config, overrides or {})
        return evaluate_protocol(self._saved_model, config["protocol"])

    def features(
        self, data: Location | None = None, live_label: str | None = None, split: str | None = None
    ) -> np.ndarray:
        """The backbone's features, [files, width], in the order of `evaluate(data).paths`.

        A video gets the mean over its frames, and a file with no face gets NaN.
        """
        return extract_features(self._saved_model, make_dataset_config(data, live_label), split)

    def stress(
        self, data: Location | None = None, live_label: str | None = None
    ) -> tuple[list[StressResult], list[str]]:
        """Does what `fastk stress` does. Returns its rows, and notes on the data."""
        return run_stress_test(self._saved_model, make_dataset_config(data, live_label))

    def export(
        self,
        out: Location,
        int8: bool = False,
        data: Location | None = None,
        live_label: str | None = None,
    ) -> Run:
        """Writes the saved model as ONNX to the new directory `out`. `data` calibrates `int8`."""
        from fastk.export.export import export_run

        dataset = make_dataset_config(data, live_label)
        export_run(self.path, out, int8, dataset, self._point, self.overrides)
        return Run(out)

    def save(self, file: Location, self_contained: bool = False) -> Run:
        """Writes the run to the new `file`, such as "detector.fastk".

        Unless `self_contained`, public weights that it did not change are referred to, not copied.
        """
        write_run_file(self._open_stored_run(), file, self_contained)
        return Run(file)

    def push_to_hub(
        self, repository: str, public: bool = False, self_contained: bool = False
    ) -> str:
        """Pushes the file of `save` to the Hugging Face repository "OWNER/NAME".

        A new repository is private, and a public one is refused, unless `public`. Returns
        "hf://OWNER/NAME@COMMIT", which `fastk.load` opens.
        """
        return push_run(self._open_stored_run(), repository, public, self_contained)[0]

    def _open_stored_run(self) -> SavedRun:
        if self._point not in (None, OperatingPoint()):
            raise UserError(
                "A saved run keeps its own threshold. Load it without threshold, apcer and bpcer, "
                "or calibrate it first."
            )
        return open_run(self.path, self.overrides)

    def calibrate(
        self,
        data: Location,
        out: Location,
        apcer: float | None = None,
        bpcer: float | None = None,
        live_label: str | None = None,
        roi: Sequence[float] | None = None,
        face_policy: str = "all",
    ) -> Run:
        """Copies the model to the new directory `out`, with a threshold that `data` sets.

        `apcer` is the fraction of each attack species to accept at most, or `bpcer` that of live
        faces to reject. Give the `roi` and `face_policy` that the `Predictor` will have.
        """
        dataset = make_dataset_config(data, live_label) or {}
        point = OperatingPoint(None, apcer, bpcer)
        face_selection = FaceSelection().replace_options(roi, face_policy)
        calibrate_model(self.path, dataset, point, out, self.overrides, face_selection)
        return Run(out)

    def adapt(self, data: Location, work_dir: Location, live_label: str | None = None) -> Run:
        """Adapts the saved model to a camera's captures, as a new run.

        Live captures alone change no score.
        """
        dataset = make_dataset_config(data, live_label)
        return _adapt_model(lambda: open_run(self.path, self.overrides), dataset, work_dir)


def _adapt_model(
    open_source: Callable[[], Any], dataset: dict[str, Any] | None, work_dir: Location
) -> Run:
    """Validates `work_dir` before it calls `open_source`, which loads the model."""
    from fastk.reporting.files import write_page

    with create_directory_atomically(work_dir, "--work-dir") as directory:
        source_model = open_source()

        from fastk.adaptation.adapt import adapt_run

        adapt_run(source_model, dataset or {}, RunDirectory(directory))
        write_page(directory)
    return Run(work_dir)


def load(
    model: Location,
    overrides: Overrides = None,
    threshold: float | None = None,
    apcer: float | None = None,
    bpcer: float | None = None,
) -> Run:
    """Opens a run or an export. It executes nothing from it, and changes no global state.

    Args:
        model: A run directory, a run file, "hf://OWNER/NAME[@REVISION]", an export directory, or
            a config that needs no training, such as "pretrained/default". A custom config is
            Python, and is executed.
        overrides: Dotted config keys to change, such as `{"device": "cpu"}`.
        threshold: Replaces the model's threshold.
        apcer: Sets the threshold so that this fraction of validation attacks is accepted.
        bpcer: Sets it so that this fraction of live validation faces is rejected.
    """
    run = Run(model, overrides, OperatingPoint(threshold, apcer, bpcer))
    if not is_pretrained(model):
        run.results  # noqa: B018 (so that a wrong path is reported here)
    return run


def _is_all_live(dataset: Mapping[str, Any]) -> bool:
    _, samples, _ = read_dataset(dataset)
    return all(sample.live for sample in samples)


def train(
    config: Location,
    data: Location | None = None,
    protocol: str | None = None,
    work_dir: Location | None = None,
    resume: bool = False,
    overrides: Overrides = None,
    live_label: str | None = None,
) -> Run:
    """Does all that `fastk train` does: prepares the data, trains, evaluates and writes a report.

    Args:
        config: A config file, a shipped name such as "ccpe/demo", or "mypackage::name".
        data: Your directory or manifest, instead of the config's datasets.
        protocol: A shipped protocol's name or a file, instead of the config's.
        work_dir: The run directory; by default a new one in work_dirs/.
        resume: Continues an unfinished run.
        overrides: Dotted config keys to change, such as `{"seed": 1}`.
        live_label: The number that means live, if a manifest's labels are numbers.
    """
    overrides = dict(overrides or {})
    if work_dir:
        overrides["work_dir"] = str(work_dir)
    if resume:
        overrides["resume"] = resume
    dataset = make_dataset_config(data, live_label)
    # Before torch is imported, so that a typo is reported at once.
    loaded_config = load_config(config, overrides, protocol, dataset)
    takes_live_only = loaded_config.live_only and not loaded_config.protocol.get("one_class")
    if takes_live_only and dataset and _is_all_live(dataset):
        from fastk.runs.pretrained import PretrainedRun

        work_dir = loaded_config.work_dir or RunDirectory.create_numbered(loaded_config.name).path
        return _adapt_model(lambda: PretrainedRun(loaded_config), dataset, work_dir)

    from fastk.engine.distributed import ranks
    from fastk.engine.protocol_folds import train_folds
    from fastk.reporting.files import write_page

    directory = train_folds(loaded_config)
    if not ranks.get_rank():
        write_page(directory.path)
    return Run(directory.path)


def datasets(
    config: Location,
    data: Location | None = None,
    protocol: str | None = None,
    overrides: Overrides = None,
    live_label: str | None = None,
    captions: bool = False,
) -> dict[str, FaceDataset]:
    """A torch Dataset of face crops for each split: "train", and any "validation" and "target".

    The arguments are those of `train`. With `captions`, a model that reads captions gets them.
    """
    from fastk.data.torch_dataset import FaceDataset
    from fastk.engine.experiment import Experiment

    loaded_config = load_config(config, overrides, protocol, make_dataset_config(data, live_label))
    experiment = Experiment(loaded_config.to_dict(), pretrained=False)
    prepared = experiment.prepare_splits(experiment.partition.splits, captions)
    return {
        split: FaceDataset(prepared_set, experiment.domains, experiment.model.training_planes)
        for split, prepared_set in prepared.items()
    }

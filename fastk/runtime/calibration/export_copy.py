"""Copies an export with a calibrated threshold."""

import json
import shutil
from pathlib import Path

from fastk.runtime.calibration.record import Calibration, read_calibration
from fastk.runtime.common.files import compute_checksums
from fastk.runtime.export import GRAPH_FILE, SETTINGS_FILE, VALIDATION_FILE, Export
from fastk.runtime.export_settings import list_required_keys, read_settings
from fastk.runtime.hooks import Overrides
from fastk.runtime.model_files import YUNET
from fastk.runtime.overrides import ConfigEditor
from fastk.runtime.validation_scores import format_anonymized_scores


class ExportCopier:
    """Gives an export, opened with `overrides`, the attributes that calibration reads of a run."""

    def __init__(self, export: Export, overrides: Overrides) -> None:
        self._source_directory = export.location
        file = export.location / SETTINGS_FILE
        self._settings = settings = read_settings(file)  # `export.config` has local paths
        self.trained_on = set(settings["trained_on"])
        self.calibration = read_calibration(settings["results"], settings["threshold"], file)
        local_keys = {"device", *settings["supply"]}
        changes = {key: value for key, value in (overrides or {}).items() if key not in local_keys}
        ConfigEditor().apply_overrides(settings["config"], changes)

    def write_calibrated_copy(self, directory: Path, calibration: Calibration) -> None:
        """Fills `directory`. The calibration's scores replace the validation scores."""
        settings, record = self._settings, calibration.record
        for name in {GRAPH_FILE, YUNET, *settings["sha256"], *settings["supply"].values()}:
            source = self._source_directory / Path(name).name
            if source.exists():
                (shutil.copytree if source.is_dir() else shutil.copyfile)(
                    source, directory / source.name
                )
        score_file = directory / VALIDATION_FILE
        score_file.write_text(format_anonymized_scores(calibration.samples), encoding="utf-8")
        changes = {
            "threshold": record["threshold"],
            "selection": record["selection"],
            "threshold_notes": calibration.notes,
            "required_keys": list_required_keys(settings["config"]),
            "sha256": settings["sha256"] | compute_checksums(directory, [score_file]),
            "results": settings["results"] | {"calibration": record},
            "trained_on": sorted(calibration.trained_on),
        }
        text = json.dumps(settings | changes, indent=2)
        (directory / SETTINGS_FILE).write_text(f"{text}\n", encoding="utf-8")

"""Classify photos and videos as live, spoof, retry, no_face or error."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from os.path import isfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastk.errors import UserError
from fastk.runtime.cli import options
from fastk.runtime.modalities import MODALITIES

if TYPE_CHECKING:
    from fastk.runtime.prediction.predictions import Prediction


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    add("paths", nargs="+", metavar="FILE_OR_DIR")
    options.add_threshold(parser)
    options.add_face_selection(parser)
    options.add_modalities(parser)
    for name in MODALITIES[1:]:
        help = f"the {name} file of one FILE; or a directory with a file of each one's stem"
        options.add_path(parser, f"--{name}", help, "PATH")
    options.add_path(parser, "--draw", "save copies with the result drawn on them")
    add("--json", action="store_true", help="print one JSON line for each file")
    add("--require-live", action="store_true", help="exit 1 unless every file is live")


def _format_line(prediction: Prediction) -> str:
    score = "" if prediction.score is None else f"{prediction.score:.3f}"
    reason = f" ({prediction.reason})" if prediction.reason else ""
    line = f"{prediction.label:8}{score:>8}  {prediction.error or prediction.path}{reason}"
    # A line break in a file's name could otherwise forge a line that starts with "live".
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def run_command(arguments: Namespace) -> Iterator[str]:
    from fastk.runtime.common.progress import create_progress_bar
    from fastk.runtime.prediction.drawing import save_drawing
    from fastk.runtime.prediction.plane_files import pair_plane_files
    from fastk.runtime.prediction.redaction import redact_source
    from fastk.runtime.prediction.sources import list_media_files

    files: list[Any] = []
    skipped: list[Path] = []
    for path in arguments.paths:
        media_files, skipped_files = list_media_files(path)
        files += media_files
        skipped += skipped_files
    if not any(isinstance(file, Path) and isfile(file) for file in files):
        names = ", ".join(map(redact_source, arguments.paths))
        raise UserError(f"There is no image or video at {names}.")
    if skipped:
        note = f"Skipped {len(skipped)} files that are hidden or not media, such as {skipped[0]}."
        print(note, file=sys.stderr)
    if arguments.draw:
        arguments.draw.mkdir(parents=True, exist_ok=True)
    predictor = options.open_predictor(arguments)
    plane_paths = {name: path for name in MODALITIES[1:] if (path := vars(arguments)[name])}
    predictor.check_planes(plane_paths, "The command line")
    predictions = predictor.predict_sources(pair_plane_files(files, plane_paths))
    counts, drawing_errors = Counter[str](), []
    with create_progress_bar("Predicting", len(files), "file", delay=3) as bar:
        bar.disable = bar.disable or sys.__stdout__ is None or sys.__stdout__.isatty()
        for file, prediction in zip(files, predictions, strict=True):
            counts[prediction.label] += 1
            yield json.dumps(prediction.to_dict()) if arguments.json else _format_line(prediction)
            if arguments.draw and prediction.faces:
                try:
                    save_drawing(predictor.draw(file, prediction), arguments.draw, file.stem)
                except (UserError, OSError) as error:
                    drawing_errors.append(error)
            bar.update()
    if not arguments.json:
        total = ", ".join(f"{count} {label}" for label, count in sorted(counts.items()))
        yield f"\n{total}. A face is live from a score of {predictor.threshold:.3f} up."
    if drawing_errors:
        count, cause = len(drawing_errors), drawing_errors[0]
        raise UserError(f"{count} drawings were not saved in {arguments.draw}: {cause}")
    if counts["error"] or (arguments.require_live and counts["live"] < len(files)):
        raise SystemExit(1)

"""The options of commands that open a model."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastk.errors import UserError

if TYPE_CHECKING:
    from fastk.runtime.prediction.predictor import Predictor

ERROR_RATES = {
    "--apcer": "attack presentation classification error rate (the fraction of attacks accepted)",
    "--bpcer": "bona fide presentation classification error rate (the fraction of live faces "
    "rejected)",
}
CONFIG_FLAGS = ("data_root", "work_dir", "seed", "resume")  # each sets the config key of its name


def parse_path(text: str) -> Path:
    """Refuses an empty path, so that an unset shell variable is not the working directory."""
    if not text:
        raise ArgumentTypeError("the path is empty")
    return Path(text)


def add_path(
    parser: ArgumentParser, name: str, help: str, metavar: str = "DIR", **settings: Any
) -> None:
    """Adds an argument whose value is a path. `settings` go to `add_argument`."""
    parser.add_argument(name, type=parse_path, metavar=metavar, help=help, **settings)


MODEL_OPTIONS: dict[str, dict[str, Any]] = {
    "--cfg-options": dict(nargs="+", action="extend", metavar="K=V", help="change config keys"),
    "--import": dict(dest="imports", action="append", metavar="MODULE", help="load a plugin"),
}


def add_model(
    parser: ArgumentParser,
    help: str = "a run or export directory, or a config such as pretrained/default",
) -> None:
    """Adds MODEL, and the options that `open_model` reads."""
    add_path(parser, "model", help, "MODEL")
    for name, settings in MODEL_OPTIONS.items():
        parser.add_argument(name, **settings)


def add_threshold(parser: ArgumentParser) -> None:
    """Adds --threshold, --apcer and --bpcer, which exclude each other."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--threshold", type=float, metavar="SCORE", help="replaces the model's own")
    for name, rate in ERROR_RATES.items():
        help = f"set the threshold from validation scores for this {rate}, such as 0.01"
        group.add_argument(name, type=float, metavar="RATE", help=help)


def parse_fractions(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not four numbers, such as 0.2,0,0.6,1") from None


def add_face_selection(parser: ArgumentParser) -> None:
    """Adds --roi and --face-policy."""
    parser.add_argument(
        "--roi",
        type=parse_fractions,
        metavar="LEFT,TOP,WIDTH,HEIGHT",
        help="ignore faces outside this region, in fractions of the frame, such as 0.2,0,0.6,1",
    )
    parser.add_argument(
        "--face-policy",
        choices=("all", "largest"),
        default="all",
        help="which faces must be live (default: all); with largest, recognise only that face",
    )


def add_modalities(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--modalities",
        type=lambda text: text.split(","),
        metavar="NAME,...",
        help="judge with only these of the model's modalities, such as rgb,ir; needs --threshold",
    )


def import_plugins(arguments: Namespace) -> None:
    """Imports the modules named by --import, which registers their components."""
    for module_name in vars(arguments).get("imports") or ():
        try:
            import_module(module_name)
        except ImportError as error:
            raise UserError(f"--import {module_name} failed: {error}") from None


def get_overrides(arguments: Namespace) -> dict[str, Any]:
    """Returns dotted config keys and their values, from --cfg-options and flags such as --seed."""
    from fastk.runtime.overrides import parse_overrides

    overrides = parse_overrides(arguments.cfg_options or ())
    for key in CONFIG_FLAGS:
        if (value := vars(arguments).get(key)) is not None:
            overrides[key] = str(value) if isinstance(value, Path) else value
    return overrides


def open_model[T](opener: Callable[..., T], arguments: Namespace) -> T:
    """Opens MODEL with `fastk.load` or `fastk.Predictor`, at the requested threshold."""
    point = {key: vars(arguments).get(key) for key in ("threshold", "apcer", "bpcer")}
    return opener(arguments.model, overrides=get_overrides(arguments), **point)


def open_predictor(arguments: Namespace) -> Predictor:
    """Opens MODEL, and reports on stderr any change of its threshold."""
    from fastk.runtime.prediction.predictor import Predictor

    keys = [key for key in ("roi", "face_policy", "modalities") if key in arguments]
    settings = {key: vars(arguments)[key] for key in keys}
    predictor = open_model(partial(Predictor, **settings), arguments)
    for note in predictor.model.threshold_notes:
        print(note, file=sys.stderr)
    return predictor

"""Follow the faces of a camera, a stream or a video, and print each change of decision."""

import json
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from fastk.runtime.cli import options
from fastk.runtime.common.signals import handle_signals

if TYPE_CHECKING:
    from fastk.runtime.live.watching import Event


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    add(
        "source",
        metavar="SOURCE",
        help="a camera's number or device, a stream's address or a video",
    )
    options.add_threshold(parser)
    options.add_face_selection(parser)
    options.add_modalities(parser)
    add("--ca-file", metavar="FILE", help="the PEM certificate to trust for a TLS stream")
    add("--json", action="store_true", help="print one JSON line for each change")
    add("--show", action="store_true", help="draw the decisions in a window; q closes it")
    parser.set_defaults(runs_until_stopped=True)


def _format_line(event: Event) -> str:
    label = f"face {event.face}: {event.label}" if event.face else event.event
    score = "" if event.score is None else f"{event.score:.3f}"
    return f"{event.time:8.2f} s  {label:16}{score:>8}  {event.message or ''}"


def run_command(arguments: Namespace) -> Iterator[str]:
    from fastk.runtime.live.sources import LiveSource
    from fastk.runtime.live.watching import Watcher
    from fastk.runtime.live.window import Window

    window = Window(f"fastk: {arguments.model}") if arguments.show else None
    source = LiveSource(arguments.source, arguments.ca_file)  # before the slow loading
    watcher = Watcher(options.open_predictor(arguments), source, window)
    # A signal is deferred to the watcher, which then withdraws every face before it stops.
    with (
        handle_signals(source.request_interrupt, signal.SIGINT, signal.SIGTERM),
        closing(watcher.generate_events()) as events,
    ):
        for event in events:
            yield json.dumps(event.to_dict()) if arguments.json else _format_line(event)

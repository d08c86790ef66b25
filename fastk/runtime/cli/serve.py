"""Serve a model over HTTP, with a page for uploads and the webcam."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from fastk.runtime.cli import options

LIMITS = {
    "megabytes": (float, "of one file (default: 200)"),
    "megapixels": (float, "of an image (default: 50); a video's frames have at most 9"),
    "seconds": (float, "of a video (default: 60)"),
    "queue": (int, "requests under way (default: 64)"),
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    options.add_threshold(parser)
    options.add_face_selection(parser)
    options.add_modalities(parser)
    add("--host", default="127.0.0.1", help="any but loopback needs the variable FASTK_TOKEN")
    add("--port", type=int, help="default: the first free one from 7860")
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="a site whose pages may call the service, such as https://app.example.com; repeatable",
    )
    for name, (option_type, help) in LIMITS.items():
        add(f"--max-{name}", type=option_type, metavar="N", help=help)


def run_command(arguments: Namespace) -> str:
    from fastk.runtime.service.app import Service
    from fastk.runtime.service.server import Server
    from fastk.runtime.service.uploads import ServiceLimits

    requested_limits = {name: vars(arguments)[f"max_{name}"] for name in LIMITS}
    limits = ServiceLimits(
        **{name: value for name, value in requested_limits.items() if value is not None}
    )
    server = Server(arguments.host, arguments.port, arguments.allow_origin)
    predictor = options.open_predictor(arguments)
    service, name = Service(predictor, limits), predictor.model.name
    with suppress(KeyboardInterrupt):
        print(
            f"Serving {name} at {server.url} until you press Ctrl-C.", file=sys.stderr, flush=True
        )
        server.run_service(service)
    return "The service has stopped."

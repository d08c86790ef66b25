"""Print a dataset's manifest, without decoding any file."""

import sys
from argparse import ArgumentParser, Namespace

from fastk.cli import options
from fastk.errors import format_list
from fastk.runtime.cli.options import add_path


def add_arguments(parser: ArgumentParser) -> None:
    help = "a reader, such as oulu, wmca, folder or manifest"
    parser.add_argument("dataset", metavar="DATASET", help=help)
    add_path(parser, "root", "the dataset's directory, or the manifest file")
    options.add_shared(parser, "--live-label", "--import")


def run_command(arguments: Namespace) -> str:
    from fastk.registry import DATASETS
    from fastk.runtime.datasets.tables import format_manifest

    config = {"type": arguments.dataset, "root": str(arguments.root)}
    reader = DATASETS.build(config, live_label=arguments.live_label)
    samples = reader.read()
    notes = reader.caveats(samples)
    if missing_paths := [sample.path for sample in samples if not sample.path.is_file()]:
        examples = format_list(missing_paths, limit=5)
        notes.append(f"{len(missing_paths)} of these files do not exist:{examples}")
    for note in notes:
        print(note, file=sys.stderr)
    # A manifest's own paths are relative to it, and this output may be saved anywhere.
    names = dict.fromkeys(
        plane.name for sample in samples for plane in sample.planes if plane.origin
    )
    plane_paths = {
        name: [str(plane.path) if (plane := sample.get_plane(name)) else "" for sample in samples]
        for name in names
    }
    return format_manifest(samples, str, **plane_paths)

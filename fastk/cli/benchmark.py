"""Train methods x protocols x seeds, then write their table and report."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from fastk.cli import options
from fastk.errors import UserError
from fastk.runtime.cli.options import add_path, get_overrides


def add_arguments(parser: ArgumentParser) -> None:
    add_list_option = partial(parser.add_argument, nargs="+", action="extend")
    parser.add_argument(
        "sweep", nargs="?", metavar="SWEEP", help="a file, or a shipped name such as ccpe_table1"
    )
    add_list_option(
        "--methods", metavar="CONFIG", help="configs to sweep, instead of those in SWEEP"
    )
    add_list_option("--protocols", metavar="NAME", help="names, or patterns such as 'ocim_leave_?'")
    add_list_option("--seeds", type=int, metavar="N", help="default: 0")
    add_list_option("--grid", metavar="K=V1,V2", help="config keys, each with a list of values")
    options.add_shared(parser, "--cfg-options", *options.DATA)
    add_path(parser, "--work-dir", "default: work_dirs/SWEEP", dest="output_directory")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="concurrent jobs (default: one per GPU)"
    )
    parser.add_argument(
        "--slurm", nargs="*", metavar="K=V", help="run on Slurm, with options like partition=gpu"
    )
    parser.add_argument("--dry-run", action="store_true", help="check and list the jobs")


def run_command(arguments: Namespace) -> str:
    from fastk.evaluation.summary import METRIC_HEADINGS
    from fastk.reporting.report import validate_metrics
    from fastk.runs.directory import WORK_DIRS
    from fastk.runtime.overrides import parse_overrides
    from fastk.sweeps import running
    from fastk.sweeps.definition import Sweep, SweepOverrides, load_sweep
    from fastk.sweeps.outdated import find_outdated_runs, supersede_runs

    if not (arguments.sweep or arguments.methods):
        raise UserError("Name a sweep, which `fastk list` shows, or configs with --methods.")
    if arguments.jobs is not None and arguments.jobs < 1:
        raise UserError(f"--jobs is at least 1, not {arguments.jobs}.")
    sweep = load_sweep(arguments.sweep) if arguments.sweep else Sweep([])
    sweep.methods = arguments.methods or sweep.methods
    default_directory = WORK_DIRS / Path(arguments.sweep or "benchmark").stem
    output_directory = (arguments.output_directory or default_directory).expanduser()
    grid = parse_overrides(arguments.grid or [])
    overrides = SweepOverrides(
        protocols=arguments.protocols or (),
        seeds=arguments.seeds or (),
        options=get_overrides(arguments),
        grid={key: value if isinstance(value, list) else [value] for key, value in grid.items()},
        dataset=options.get_dataset_config(arguments),
    )
    jobs = sweep.create_jobs(output_directory, overrides)
    running.check_jobs(jobs)
    # A plugin evaluator's metric names are known only after it has run.
    unknown_metrics = set(sweep.metrics) - METRIC_HEADINGS.keys()
    if unknown_metrics and not any(job.load().evaluators for job in jobs):
        validate_metrics(sweep.metrics, METRIC_HEADINGS)
    outdated = find_outdated_runs(jobs)
    if arguments.dry_run:
        return running.list_jobs(jobs, output_directory, outdated)
    slurm = None if arguments.slurm is None else parse_overrides(arguments.slurm)
    supersede_runs(outdated)
    running.run_jobs(jobs, output_directory, arguments.jobs, slurm)
    return running.report_jobs(jobs, output_directory, sweep.title, sweep.metrics)

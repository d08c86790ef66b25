"""Compute the metrics of a score file."""

from argparse import ArgumentParser, Namespace

from fastk.cli import options
from fastk.runtime.cli.options import add_path


def add_arguments(parser: ArgumentParser) -> None:
    add_path(parser, "scores", "a CSV file; higher is live", "SCORES")
    add_path(parser, "--dev", "sets the threshold (default: SCORES, as oracle)", "SCORES")
    options.add_shared(parser, "--live-label", "--json")


def run_command(arguments: Namespace) -> str | dict:
    from fastk.evaluation.evaluators import Evaluation
    from fastk.evaluation.score_files import read_scores
    from fastk.evaluation.summary import summarize_metrics

    scores = read_scores(arguments.scores, arguments.live_label)
    dev_scores = arguments.dev and read_scores(arguments.dev, arguments.live_label)
    metrics, dev_failures = Evaluation().evaluate_at_dev_threshold(scores, dev_scores)
    notes = [f"{arguments.dev.name}, which set the threshold: {text}" for text in dev_failures]
    if arguments.json:
        return metrics | ({"notes": notes} if notes else {})
    return summarize_metrics([(arguments.scores.name, metrics)], notes)

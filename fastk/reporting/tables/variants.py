"""Labels that separate runs of one config whose data, captions or code differ."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from fastk.reporting.grouping import cluster_by, group_by, make_config_key
from fastk.reporting.runs import SAMPLE_KEYS, RunRecord

DIGEST_LENGTH = 8
Variants = dict[RunRecord, tuple[str, ...]]


def _get_split_rule(run: RunRecord) -> Hashable:
    """Returns a key of the options that divide the source files into training and validation."""
    return (
        run.results["validation_method"],
        run.protocol.get("validation"),
        bool(run.protocol.get("train_on_dev")),
        bool(run.protocol.get("column_synonyms")),
    )


def has_same_training_data(first: RunRecord, second: RunRecord) -> bool:
    """Returns whether two runs had the same source files, however their configs divided them."""
    if first.fingerprints.get("unlabeled") != second.fingerprints.get("unlabeled"):
        return False
    if first.fingerprints.get("train") == second.fingerprints.get("train"):
        return True
    if _get_split_rule(first) == _get_split_rule(second):
        return False
    return first.source_files == second.source_files


def _has_same_data(first: RunRecord, second: RunRecord) -> bool:
    if _get_split_rule(first) == _get_split_rule(second):
        return first.data_key == second.data_key
    first_folds, second_folds = first.siblings or [first], second.siblings or [second]
    return len(first_folds) == len(second_folds) and all(
        has_same_training_data(left, right)
        and left.fingerprints.get("target") == right.fingerprints.get("target")
        and left.fingerprints.get("adapted") == right.fingerprints.get("adapted")
        for left, right in zip(first_folds, second_folds, strict=True)
    )


def has_same_code(first: RunRecord, second: RunRecord) -> bool:
    """Returns whether two runs ran the same code, apart from plugins that only one of them uses."""
    if first.code_digest == second.code_digest:
        return True
    first_parts, second_parts = first.code_parts, second.code_parts
    shared_names = first_parts.keys() & second_parts.keys()
    if first_parts.keys() == second_parts.keys() or "fastk" not in shared_names:
        return False
    return all(first_parts[name] == second_parts[name] for name in shared_names)


def _describe_sample_keys(run: RunRecord, reference: RunRecord) -> tuple[str, ...]:
    """Returns `key=value` for each of SAMPLE_KEYS in which `run` differs from `reference`."""
    return tuple(
        f"{key}={run.protocol.get(key)}"
        for key in SAMPLE_KEYS
        if (run.protocol.get(key) or None) != (reference.protocol.get(key) or None)
    )


def _label_data(runs: Sequence[RunRecord]) -> Variants:
    """Labels the runs of one protocol and target whose samples differ from the first run's."""
    labels: Variants = {}
    version_counts = defaultdict[tuple[str, ...], int](int)
    for group in cluster_by(runs, _has_same_data):
        options = _describe_sample_keys(group[0], runs[0])
        version_counts[options] += 1
        version = version_counts[options]
        data_labels = (*options, f"data version {version}") if version > 1 else options
        for same_method in group_by(group, lambda run: make_config_key(run.method)):
            for run, input_labels in _label_inputs(same_method).items():
                labels[run] = (*run.data_warnings, *data_labels, *input_labels)
    return labels


def _label_inputs(runs: Sequence[RunRecord]) -> Variants:
    """Labels the runs of one method and the same files whose splits or captions differ."""
    labels: Variants = {}
    for split_version, same_splits in enumerate(group_by(runs, lambda run: run.data_key), 1):
        caption_groups = group_by(same_splits, lambda run: run.captions_key)
        for caption_version, group in enumerate(caption_groups, 1):
            versions = {"split": split_version, "captions": caption_version}
            texts = [f"{kind} version {number}" for kind, number in versions.items() if number > 1]
            labels |= dict.fromkeys(group, tuple(texts))
    return labels


def label_variants(runs: Sequence[RunRecord]) -> Variants:
    """Returns, for each run, the labels that distinguish it from other runs of its config."""
    labels: Variants = {}
    for group in group_by(
        runs, lambda run: (make_config_key(run.setting), run.target, run.data_warnings)
    ):
        labels |= _label_data(group)
    # A row spans targets and its Mean averages them, so code is compared across targets.
    code_groups = [
        *group_by(runs, lambda run: run.name),
        *group_by(runs, lambda run: make_config_key(run.method)),
    ]
    ambiguous_runs = {
        run for group in code_groups if len(cluster_by(group, has_same_code)) > 1 for run in group
    }
    for run in ambiguous_runs:
        digest = run.code_digest[:DIGEST_LENGTH] if run.code_digest else "not recorded"
        labels[run] += (f"code {digest}",)
    return labels

"""Crop a config's faces into the cache, ahead of training."""

from argparse import ArgumentParser, Namespace

from fastk.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_shared(parser, "config", *options.CONFIG)


def run_command(arguments: Namespace, captions: bool = False) -> str:
    config = options.load_config_argument(arguments)

    from fastk.data.dataset import collect_caveats
    from fastk.engine.distributed import ranks
    from fastk.engine.experiment import Experiment
    from fastk.engine.protocol_folds import build_fold_configs

    ranks.init_process_group()
    lines = []
    for fold, fold_config in (build_fold_configs(config) or {"": config}).items():
        experiment = Experiment(fold_config.to_dict(), pretrained=False)
        prepared = experiment.prepare_splits(experiment.partition.splits, captions)
        unit = "captioned crops" if prepared["train"].captions else "crops"
        for split, prepared_set in prepared.items():
            counts = f"{len(prepared_set.samples)} files, {len(prepared_set.crops)} {unit}"
            lines.append(f"{fold} {split}: {counts}".lstrip())
        lines += [*experiment.partition.caveats, *collect_caveats(prepared)]
    return "\n".join(dict.fromkeys(lines))

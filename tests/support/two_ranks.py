"""The script of each rank: trains, and saves the recorded weights and inputs to rank_N.pt."""

import json
import sys
from pathlib import Path

import torch
from mmengine.hooks import Hook

from fastk.batching.loader import BatchLoader
from fastk.engine.distributed import ranks
from support.training import BrightnessCaptioner, build_tiny_runner


class WeightRecorder(Hook):
    def before_val(self, runner):
        recorded["weights"][runner.iter] = [
            parameter.detach().cpu().clone() for parameter in runner.model.parameters()
        ]


if __name__ == "__main__":
    data, config, overrides = sys.argv[1:]
    runner = build_tiny_runner(Path(data), "run", json.loads(overrides), config)
    recorded = {
        "weights": {},
        "inputs": [],
        "buffers": [],
        "captioned": BrightnessCaptioner.described,
    }
    runner.register_hook(WeightRecorder())
    next(iter(runner.model.losses.values())).register_forward_pre_hook(
        lambda _, inputs: recorded["inputs"].append(inputs[1].images.detach().clone())
    )
    original_compute_scores = BatchLoader.compute_scores

    def record_buffers_and_score(loader, *shard):
        recorded["buffers"].append([buffer.cpu().clone() for buffer in loader.model.buffers()])
        return original_compute_scores(loader, *shard)

    BatchLoader.compute_scores = record_buffers_and_score
    recorded["final"] = runner.train().state_dict()
    torch.save(recorded, f"rank_{ranks.get_rank()}.pt")

# Single source: one training, tested on each of the other three.
_base_ = "_ocim.py"

protocol = dict(sources=["oulu"], target=["msu", "casia", "replay"])

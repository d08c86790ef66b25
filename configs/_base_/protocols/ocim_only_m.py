# Single source: one training, tested on each of the other three.
_base_ = "_ocim.py"

protocol = dict(sources=["msu"], target=["casia", "replay", "oulu"])

# The owner's split: ten subjects train, and ten are tested.
_base_ = "_intra.py"

protocol = dict(datasets=dict(rose=dict(type="rose")))

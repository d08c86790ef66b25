# Replays alone: three media train, and the fourth is tested.
_base_ = "_intra.py"

protocol = dict(
    datasets=dict(siw=dict(type="siw", tested_medium=None)),
    fold_over="datasets.siw.tested_medium",
    fold_values=[1, 2, 3, 4],
)

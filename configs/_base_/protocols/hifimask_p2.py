# Each type of mask is unseen in turn.
_base_ = "_intra.py"

protocol = dict(
    datasets=dict(hifimask=dict(type="hifimask", protocol=None)),
    fold_over="datasets.hifimask.protocol",
    fold_values=[2.1, 2.2, 2.3],
)

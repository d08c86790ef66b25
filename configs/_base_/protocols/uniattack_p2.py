# Physical attacks are unseen, and then digital ones.
_base_ = "uniattack_p1.py"

protocol = dict(
    datasets=dict(uniattack=dict(protocol=None)),
    fold_over="datasets.uniattack.protocol",
    fold_values=[2.1, 2.2],
)

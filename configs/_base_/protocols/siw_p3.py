# From prints to replays, and from replays to prints.
_base_ = "_intra.py"

protocol = dict(datasets=dict(siw=dict(type="siw")), fold_over="unseen_attack")

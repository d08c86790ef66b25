# A user's config, which inherits the one that the installed package ships.
_base_ = "fastk_example::door"

evaluators = dict(cost=dict(ratio=10.0))

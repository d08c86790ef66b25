_base_ = "_shared_vit.py"

model = dict(
    backbone=dict(embeddings=True),
    adapters=dict(uncertainty=dict(type="UncertaintyAdapter")),
    head=dict(type="LinearHead"),
    losses=dict(prototype=dict(type="PrototypeLoss", weight=0.3)),
)

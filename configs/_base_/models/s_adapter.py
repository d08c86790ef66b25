_base_ = "vit.py"

model = dict(
    adapters=dict(statistical=dict(type="StatisticalAdapter")),
    head=dict(type="LinearHead"),
    losses=dict(style=dict(type="LiveGramLoss", weight=0.1)),
)

_base_ = "_resnet18.py"

model = dict(
    head=dict(type="DomainHeads"),
    losses=dict(
        classification=dict(type="DomainMeanLoss"),
        contrast=dict(type="SupConLoss", weight=0.1 * 0.1 / 0.07),
    ),
)

_base_ = "_resnet18.py"

model = dict(
    backbone=dict(first_blocks=3),
    head=dict(type="StyleAssemblyHead", released=False),
    losses=dict(
        adversarial=dict(type="DomainAdversarialLoss"), contrast=dict(type="StyleContrastLoss")
    ),
)

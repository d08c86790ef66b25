_base_ = "_resnet18.py"

model = dict(
    backbone=dict(
        random_blocks=[-1],
        architecture=dict(zero_init_last=False),  # as torchvision starts a block
    ),
    head=dict(type="MLPHead"),
    losses=dict(
        triplet=dict(type="AsymmetricTripletLoss", margin=0.1, weight=1.0),
        adversarial=dict(type="SingleSideAdversarialLoss", ramp=4000, weight=0.5),
    ),
)

# The first three stages of ResNet-18, under a linear head.
_base_ = "_resnet18.py"

model = dict(
    backbone=dict(name="resnet18.a1_in1k", first_blocks=3, input_size=96),
    head=dict(type="LinearHead"),
)

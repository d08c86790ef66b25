_base_ = "_parts.py"

model = dict(
    backbone=dict(
        type="TimmModel",
        name="densenet161.tv_in1k",
        pretrained=True,
        first_blocks=2,
        input_size=224,
    ),
    head=dict(type="BinaryMapHead"),
    losses=dict(classification=dict(type="BinaryMapLoss")),
)

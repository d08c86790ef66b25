_base_ = "_parts.py"

model = dict(
    modalities=["rgb", "depth", "ir"],
    backbone=dict(
        type="SeparateStreams",
        source=dict(type="TimmModel", name="densenet161.tv_in1k", pretrained=True, first_blocks=2),
    ),
    head=dict(type="ModalityHeads"),
    losses=dict(
        classification=dict(weight=0.5), focal=dict(type="CrossModalFocalLoss", weight=0.5)
    ),
)

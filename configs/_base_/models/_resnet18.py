_base_ = "_parts.py"

model = dict(
    backbone=dict(type="TimmModel", name="resnet18.tv_in1k", pretrained=True, input_size=256)
)

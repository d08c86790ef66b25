_base_ = "_parts.py"

model = dict(
    backbone=dict(type="CDCN", stem_width=64, block_widths=[[128, 196, 128]] * 3, input_size=256),
    head=dict(type="DepthMapHead", widths=[128, 64]),
    losses=dict(classification=dict(type="DepthMapLoss")),
)

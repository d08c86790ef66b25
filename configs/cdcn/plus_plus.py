# CDCN++: the blocks that its architecture search found, and a spatial gate on each.
_base_ = "ocim_leave_o.py"

model = dict(
    backbone=dict(block_widths=[[128, 204, 128], [153, 128, 179, 128], [128, 153, 128]]),
    head=dict(widths=[128], gate_sizes=[7, 5, 3]),
)

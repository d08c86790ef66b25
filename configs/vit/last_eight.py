# The supplement's Table 7.
_base_ = "ocim_leave_o.py"

train_cfg = dict(stages=dict(main=dict(trainable=["backbone.blocks.-8:", "backbone.pool", "head"])))

_base_ = "demo.py"

_last = ["backbone.blocks.-1", "backbone.pool", "text_encoder.blocks.-1"]
train_cfg = dict(optimizer=dict(lr=1e-5), stages=dict(main=dict(trainable=[*_last, "head"])))

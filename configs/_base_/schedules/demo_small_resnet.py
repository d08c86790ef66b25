_base_ = "demo.py"

train_cfg = dict(
    batch_size=16,
    optimizer=dict(lr=1e-3),
    stages=dict(main=dict(trainable=["backbone.blocks.-1", "head"])),
)

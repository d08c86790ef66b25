_base_ = "demo.py"

train_cfg = dict(
    optimizer=dict(lr=1e-5),
    stages=dict(main=dict(trainable=["backbone.blocks.-1", "backbone.pool", "prompts"])),
)

# CCPE on colour, depth and infrared. The captioner reads only the colour. See demo.py.
_base_ = [
    "../_base_/models/ccpe.py",
    "../_base_/protocols/synthetic_depth.py",
    "../_base_/schedules/ccpe_frozen.py",
]

model = dict(modalities=["rgb", "depth", "ir"], backbone=dict(input_size=64))
captioner = dict(model="HuggingFaceTB/SmolVLM-256M-Instruct")
_trainable = ["backbone.blocks.-1", "backbone.pool", "prompts", "head", "losses"]
train_cfg = dict(
    batch_size=8,
    optimizer=dict(lr=2e-4),
    paramwise_cfg=dict(custom_keys=dict(early_fusion=dict(lr_mult=50), backbone=dict(lr_mult=0.5))),
    stages=dict(main=dict(steps=30, trainable=_trainable)),
    val_interval=30,
)

# FLIP-IT on colour, depth and infrared, with a frozen text encoder. See demo.py.
_base_ = [
    "../_base_/models/flip_it.py",
    "../_base_/protocols/synthetic_depth.py",
    "../_base_/schedules/demo.py",
]

model = dict(modalities=["rgb", "depth", "ir"], backbone=dict(input_size=64))
train_cfg = dict(
    optimizer=dict(lr=5e-5),
    paramwise_cfg=dict(custom_keys=dict(early_fusion=dict(lr_mult=200))),
    stages=dict(main=dict(steps=30)),
    val_interval=30,
)

# ViT on colour, depth and infrared, in about a minute on a CPU. Only depth separates the classes.
# Gradients pass through the whole backbone to the fusion, so the images are small.
_base_ = [
    "../_base_/models/vit.py",
    "../_base_/protocols/synthetic_depth.py",
    "../_base_/schedules/demo.py",
]

model = dict(modalities=["rgb", "depth", "ir"], backbone=dict(input_size=64))
train_cfg = dict(
    paramwise_cfg=dict(custom_keys=dict(early_fusion=dict(lr_mult=100))),
    stages=dict(main=dict(steps=20)),
)

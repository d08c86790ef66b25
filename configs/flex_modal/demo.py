# Flex-Modal in a minute on a CPU: two blocks, small images, and only depth separates the classes.
_base_ = [
    "../_base_/models/flex_modal.py",
    "../_base_/protocols/synthetic_depth.py",
    "../_base_/schedules/flex_modal.py",
]

model = dict(backbone=dict(input_size=32, source=dict(first_blocks=2)))
protocol = dict(test_modalities=[["rgb"], ["rgb", "depth"], ["rgb", "ir"], ["rgb", "depth", "ir"]])
train_cfg = dict(
    batch_size=8,
    sampler=dict(type="BalancedSampler"),
    optimizer=dict(lr=3e-4),
    stages=dict(main=dict(epochs=None, steps=30, trainable=["backbone.blocks.-1", "head"])),
    val_interval=15,
    log_interval=10,
)

# MMDG in a minute on a CPU: two blocks, small images, and only depth separates the classes.
_base_ = [
    "../_base_/models/mmdg.py",
    "../_base_/protocols/synthetic_depth.py",
    "../_base_/schedules/mmdg.py",
]

model = dict(backbone=dict(input_size=32, source=dict(first_blocks=2)))
protocol = dict(test_modalities=[["rgb"], ["rgb", "depth"], ["rgb", "ir"], ["rgb", "depth", "ir"]])
train_cfg = dict(
    batch_size=6,
    optimizer=dict(lr=2e-4),
    stages=dict(main=dict(epochs=None, steps=20)),
    val_interval=10,
    log_interval=10,
)

# CMFL in a minute on a CPU: one dense block, small images, and only depth separates the classes.
_base_ = [
    "../_base_/models/cmfl.py",
    "../_base_/protocols/synthetic_depth.py",
    "../_base_/schedules/cmfl.py",
]

model = dict(backbone=dict(input_size=48, source=dict(name="densenet121.tv_in1k", first_blocks=1)))
protocol = dict(test_modalities=[["rgb"], ["rgb", "depth"], ["rgb", "ir"], ["rgb", "depth", "ir"]])
train_cfg = dict(
    batch_size=8,
    sampler=dict(type="BalancedSampler"),
    optimizer=dict(lr=2e-3),
    stages=dict(main=dict(epochs=None, steps=60)),
    val_interval=30,
    log_interval=10,
)

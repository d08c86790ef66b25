# CDCN in minutes on a CPU: simulated cameras, a quarter of the width, and 64 pixels.
_base_ = [
    "../_base_/models/cdcn.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo.py",
]

# `cue` adds a depth map for each live face.
# With no pretraining, 56 images are too few for subtle attacks.
protocol = dict(datasets=dict(synthetic=dict(cue="rgb", subtle=False)))
model = dict(
    backbone=dict(stem_width=16, block_widths=[[32, 49, 32]] * 3, input_size=64),
    head=dict(widths=[32, 16]),
)
train_cfg = dict(
    optimizer=dict(lr=1e-3),
    stages=dict(main=dict(steps=120, trainable=["*"])),
    val_interval=40,
    log_interval=40,
)
augment = dict(fixed_views=None)

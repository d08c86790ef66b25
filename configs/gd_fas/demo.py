# GD-FAS in minutes on a CPU: simulated cameras, and only each encoder's last block is trained.
_base_ = [
    "../_base_/models/gd_fas.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/gd_fas.py",
]

_last = ["backbone.blocks.-1", "backbone.pool", "text_encoder.blocks.-1"]
train_cfg = dict(
    batch_size=12,
    optimizer=dict(lr=1e-5),
    stages=dict(main=dict(steps=60, trainable=[*_last, "head", "losses"])),
    val_interval=20,
    log_interval=10,
)
augment = dict(fixed_views=2)

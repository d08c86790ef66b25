# SA-FAS in minutes on a CPU: simulated cameras, and only the last stage is trained.
_base_ = [
    "../_base_/models/sa_fas.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/sa_fas.py",
]

train_cfg = dict(
    batch_size=16,
    step=dict(start=1),
    stages=dict(main=dict(epochs=None, steps=100, trainable=["backbone.blocks.-1", "head"])),
    val_interval=20,
    log_interval=10,
)
augment = dict(fixed_views=2)

# SSDG in minutes on a CPU: simulated cameras, and only the last stage is trained.
_base_ = [
    "../_base_/models/ssdg.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/ssdg.py",
]

model = dict(losses=dict(adversarial=dict(ramp=100)))
train_cfg = dict(
    batch_size=dict(per_domain=3),
    optimizer=dict(lr=1e-3),
    stages=dict(main=dict(steps=100, trainable=["backbone.blocks.-1", "head", "losses"])),
    val_interval=20,
    log_interval=10,
)
augment = dict(fixed_views=2)

# Minutes on a CPU: few layers are trainable, so most of the backbone is computed once.
_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=8,
    optimizer=dict(type="Adam", lr=1e-4),
    stages=dict(main=dict(steps=60, trainable=["backbone.blocks.-1", "backbone.pool", "head"])),
    val_interval=20,
    log_interval=10,
)
augment = dict(fixed_views=2)

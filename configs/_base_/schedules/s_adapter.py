_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=dict(per_domain=2),
    optimizer=dict(type="Adam", lr=1e-4),
    scheduler=dict(type="CosineAnnealingLR"),
    stages=dict(main=dict(epochs=20, trainable=["adapters", "head"])),
)
augment = dict(pipelines=dict(main=[]))

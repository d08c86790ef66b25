_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=dict(per_domain=16),
    optimizer=dict(type="Adam", lr=3e-6, weight_decay=1e-6),
    scheduler=dict(type="StepLR", step_size=100, gamma=0.1),
    stages=dict(main=dict(steps=400, trainable=["*"])),
    val_interval=10,
)
_view = [
    dict(type="Rotation", degrees=180, probability=1, black=True),
    dict(type="ResizedCrop", area=[0.9, 0.9], ratio=1),
    dict(type="Flip"),
]
augment = dict(pipelines=dict(main=_view, second=_view))

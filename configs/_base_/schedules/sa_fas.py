_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=96,
    sampler=dict(type="ShuffledSampler"),
    optimizer=dict(type="SGD", lr=5e-3, momentum=0.9, weight_decay=5e-4),
    scheduler=dict(type="StepLR", step_size=40, gamma=0.5, by_epoch=True),
    step=dict(type="AlignedHeadsStep", start=20),
    stages=dict(main=dict(epochs=100, trainable=["*"])),
)
_view = [
    dict(type="Rotation", degrees=180, probability=1, black=True),
    dict(type="ResizedCrop", area=[0.2, 1.0], ratio=1),
    dict(type="Flip"),
]
augment = dict(pipelines=dict(main=_view, second=_view))

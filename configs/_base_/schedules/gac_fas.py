_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=96,
    sampler=dict(type="ShuffledSampler"),
    optimizer=dict(type="SGD", lr=5e-3, momentum=0.9, weight_decay=1e-4),
    paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=10))),
    scheduler=dict(type="StepLR", step_size=40, gamma=0.5, by_epoch=True),
    stages=dict(
        head=dict(epochs=1, trainable=["head"]),
        main=dict(epochs=99, trainable=["*"], step=dict(type="DomainAscentStep", start=9)),
    ),
)
_view = [
    dict(type="ResizedCrop", area=[0.08, 1.0]),
    dict(type="Flip"),
    dict(type="Rotation", degrees=180, probability=1, black=True),
    dict(type="Erasing", area=[0.01, 1.0], value=None),
]
augment = dict(pipelines=dict(main=_view, second=_view))

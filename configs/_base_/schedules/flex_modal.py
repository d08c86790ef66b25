_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=64,
    sampler=dict(type="ShuffledSampler"),
    optimizer=dict(type="AdamW", lr=1e-5, weight_decay=0.05),
    scheduler=dict(type="StepLR", step_size=20, gamma=0.5, by_epoch=True),
    stages=dict(main=dict(epochs=30, trainable=["*"])),
)
augment = dict(
    pipelines=dict(
        main=[
            dict(type="ChannelShift", largest=40 / 255, probability=1),
            dict(type="Gamma", power=[0.5, 1.5], probability=1),
            dict(type="Flip"),
            dict(type="Erasing", area=[0.001, (30 / 224) ** 2], probability=1),
        ]
    )
)

_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=7,
    sampler=dict(type="ShuffledSampler"),
    optimizer=dict(type="Adam", lr=1e-4, weight_decay=5e-5),
    scheduler=dict(type="StepLR", step_size=500, gamma=0.5, by_epoch=True),
    stages=dict(main=dict(epochs=1400, trainable=["*"])),
    val_interval=2000,
    log_interval=500,
)
augment = dict(pipelines=dict(main=[dict(type="Flip")]))

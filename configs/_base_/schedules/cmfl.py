_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=64,
    sampler=dict(type="ShuffledSampler"),
    optimizer=dict(type="Adam", lr=1e-4, weight_decay=1e-6),
    stages=dict(main=dict(epochs=25, trainable=["*"])),
)
augment = dict(pipelines=dict(main=[dict(type="Flip")]))

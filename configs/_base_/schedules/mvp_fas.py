_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=18,
    sampler=dict(type="ShuffledSampler"),
    optimizer=dict(type="Adam", lr=1e-6, weight_decay=1e-3),
    stages=dict(
        main=dict(epochs=30, trainable=["backbone", "adapters", "prompts", "head", "losses"])
    ),
)

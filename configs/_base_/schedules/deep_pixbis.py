_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=32,
    optimizer=dict(type="Adam", lr=1e-4, weight_decay=1e-5),
    stages=dict(main=dict(epochs=50, trainable=["*"])),
)

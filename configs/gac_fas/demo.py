# GAC-FAS in minutes on a CPU: simulated cameras, and only the last stage is trained.
_base_ = [
    "../_base_/models/gac_fas.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/gac_fas.py",
]

train_cfg = dict(
    batch_size=8,
    optimizer=dict(lr=1e-3),
    stages=dict(
        head=dict(epochs=None, steps=40),
        main=dict(
            epochs=None, steps=20, trainable=["backbone.blocks.-1", "head"], step=dict(start=0)
        ),
    ),
    val_interval=20,
    log_interval=10,
)
augment = dict(fixed_views=2)

_base_ = "demo.py"

train_cfg = dict(
    stages=dict(
        _delete_=True,  # or the new stage would come last
        head=dict(steps=100, trainable=["head"]),
        main=dict(steps=60, trainable=["backbone.blocks.-1", "backbone.pool", "adapters", "head"]),
    )
)

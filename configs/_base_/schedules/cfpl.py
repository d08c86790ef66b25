_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=12,
    optimizer=dict(type="AdamW", lr=1e-6, weight_decay=0.05),
    stages=dict(
        main=dict(epochs=20, trainable=["backbone", "adapters", "prompts", "head", "losses"])
    ),
)
augment = dict(pipelines=dict(main=[dict(type="ResizedCrop", area=[0.75, 1.0]), dict(type="Flip")]))

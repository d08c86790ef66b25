_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=32,
    optimizer=dict(type="Adam", lr=5e-5, weight_decay=1e-3),
    step=dict(type="ReGradStep"),
    compile=False,  # a compiled backward pass may reuse buffers that ReGrad's next pass needs
    stages=dict(
        main=dict(
            epochs=70,
            trainable=[
                "backbone.embeddings",
                "backbone.blocks.-1",
                "backbone.pool",
                "adapters",
                "head",
            ],
        )
    ),
)
augment = dict(
    pipelines=dict(
        main=[
            dict(type="ChannelShift", largest=40 / 255, probability=1),
            dict(type="Gamma", power=[0.5, 1.5], probability=1),
            dict(type="Flip"),
        ]
    )
)

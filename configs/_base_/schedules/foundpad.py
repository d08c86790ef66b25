_base_ = "_defaults.py"

train_cfg = dict(
    batch_size=64,
    accumulate=8,
    optimizer=dict(type="AdamW", lr=1e-6, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=1000))),
    clip_grad=dict(max_norm=5),
    stages=dict(main=dict(epochs=40, trainable=["adapters", "head"])),
    val_interval=10,
    log_interval=10,
)
augment = dict(
    pipelines=dict(
        main=[
            dict(type="ResizedCrop", area=[0.766, 0.766], ratio=1),  # 224 pixels of 256
            dict(type="Flip"),
            dict(type="Gamma"),
            dict(type="ChannelShift"),
            dict(type="ColourJitter", brightness=0.1, contrast=0.1, saturation=0.1, hue=0.1),
        ]
    )
)

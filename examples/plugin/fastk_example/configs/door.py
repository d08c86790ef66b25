_base_ = "fastk::clip/demo.py"
custom_imports = dict(imports=["fastk_example"])

model = dict(
    backbone=dict(_delete_=True, type="SmallConvNet"),
    text_encoder=dict(name="ViT-B-16-quickgelu", pretrained="openai"),
    adapters=dict(whiten=dict(type="PartlyWhiten")),
    prompts=dict(classes=dict(_delete_=True, type="PlacePrompt")),
    head=dict(type="BridgeHead"),
    losses=dict(margin=dict(type="MarginLoss")),
)
protocol = dict(datasets=dict(_delete_=True, log=dict(type="door_log", root="door_log")))
evaluators = dict(cost=dict(type="DoorCost", ratio=5.0))
train_cfg = dict(
    batch_size=16,
    optimizer=dict(lr=3e-3),
    stages=dict(main=dict(steps=150, trainable=["backbone", "adapters", "head"])),
    val_interval=50,
    log_interval=50,
)

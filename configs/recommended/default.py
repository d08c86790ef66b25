# For your own captures: pretrained/default, plus ridge regression on the middle and late blocks of
# its frozen CLIP. docs/reference/recipe.md has the reasons.
_base_ = "../pretrained/default.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="PooledBlocks",
        source={{_base_.model.backbone}},
        blocks=[-8, -7, -6, -5, -4, -3, -2, -1],
        embedding=True,
    ),
    branches=dict(closeness=dict(backbone=dict(type="ClosenessInput"))),
    head=dict(
        _delete_=True, type="HeadWithPrior", prior={{_base_.model.head}}, closeness="closeness"
    ),
    losses=dict(classification=dict(type="SquaredErrorLoss")),
)
augment = dict(pipelines=dict(main=[]))
train_cfg = dict(
    batch_size=128,
    step=dict(type="RidgeStep"),  # in closed form
    optimizer=dict(weight_decay=2e-5),  # of which it reads only the decay
    stages=dict(main=dict(steps=1, trainable=["head"])),
    log_interval=1,
)
cross_validation = 8
min_threshold = 0.5

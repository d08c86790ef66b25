# As the released code trains: ImageNet's statistics, the head first on the ViT without adapters,
# then adapters summed with their skips, and no cosine loss.
_base_ = "ocim_leave_o.py"

model = dict(
    backbone=dict(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
    adapters=dict(ensemble=dict(summed=True, init_std=0.02, cosine_weight=0.0)),
)
train_cfg = dict(stages=dict(head=dict(bypass_adapters=True)))

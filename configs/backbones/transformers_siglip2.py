# CoOp on SigLIP 2, in minutes on a CPU: simulated cameras, and both encoders stay frozen.
_base_ = [
    "../_base_/models/coop.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo.py",
]

model = dict(
    backbone=dict(
        _delete_=True,
        type="TransformersModel",
        name="google/siglip2-base-patch16-224",
        pretrained=True,
    ),
    prompts=dict(
        classes=dict(spoof="face on a screen or on paper", live="face in front of the camera")
    ),
)
# The image features are cached, so a larger batch adds almost nothing to a step's cost.
train_cfg = dict(
    batch_size=64,
    optimizer=dict(lr=1e-2),  # SigLIP 2's token vectors are far larger than CLIP's
    stages=dict(main=dict(steps=60, trainable=["prompts"])),
)
augment = dict(fixed_views=1)

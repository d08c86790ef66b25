_base_ = "_parts.py"

model = dict(
    modalities=["rgb", "depth", "ir"],
    backbone=dict(
        type="SharedStreams",
        source=dict(
            type="TimmModel",
            name="vit_base_patch16_224.orig_in21k_ft_in1k",
            pretrained="google/vit-base-patch16-224",
        ),
    ),
)

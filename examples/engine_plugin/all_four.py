_base_ = "fastk::ssdg/demo.py"
custom_imports = dict(imports=["fastk_engine_example"])
model = dict(
    head=dict(_delete_=True, type="PixelwiseHead", block=2),
    losses=dict(_delete_=True, pixelwise=dict(type="PixelwiseLoss")),
)
augment = dict(pipelines=dict(main=[dict(type="Flip"), dict(type="FadedPrint")]))
train_cfg = dict(
    step=dict(type="SAM", rho=0.05),
    sampler=dict(type="ShuffleOnce"),
    stages=dict(main=dict(trainable=["backbone.blocks.2", "head"])),
)

# The same with a quarter of CLIP's work: only the wide crop, at 160 pixels. Its
# weights are rounded to 4 bits, so that its export is small.
_base_ = "default.py"

model = dict(
    backbone=dict(architecture=dict(vision_cfg=dict(image_size=160)), round_weights=True),
    branches=dict(wide=None),
    head=dict(scenes=[], scene=1.85, texture=0.65, offset=-3.2),
)
protocol = dict(crop=dict(scale=8.0))

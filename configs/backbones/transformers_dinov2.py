# ViTAF on DINOv2, in minutes on a CPU: simulated cameras, and adapters in the last two blocks.
_base_ = "../vitaf/demo.py"

model = dict(
    backbone=dict(
        _delete_=True, type="TransformersModel", name="facebook/dinov2-small", pretrained=True
    )
)
protocol = dict(shots=None)

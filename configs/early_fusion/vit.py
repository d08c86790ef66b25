_base_ = [
    "../_base_/models/vit.py",
    "../_base_/protocols/wcps_leave_w.py",
    "../_base_/schedules/vit.py",
]

model = dict(modalities=["rgb", "depth", "ir"])

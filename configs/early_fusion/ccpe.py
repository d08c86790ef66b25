_base_ = [
    "../_base_/models/ccpe.py",
    "../_base_/protocols/wcps_leave_w.py",
    "../_base_/schedules/ccpe.py",
]

model = dict(modalities=["rgb", "depth", "ir"])

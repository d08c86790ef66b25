_base_ = [
    "../_base_/models/cmfl.py",
    "../_base_/protocols/wmca_leave_attack.py",
    "../_base_/schedules/cmfl.py",
]

model = dict(modalities=["rgb", "depth"])

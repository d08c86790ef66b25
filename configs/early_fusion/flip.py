_base_ = [
    "../_base_/models/flip_mcl.py",
    "../_base_/protocols/wcps_leave_w.py",
    "../_base_/schedules/flip_mcl.py",
]

model = dict(modalities=["rgb", "depth", "ir"])
train_cfg = dict(batch_size=dict(per_domain=8))

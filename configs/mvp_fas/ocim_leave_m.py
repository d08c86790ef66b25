_base_ = [
    "../_base_/models/mvp_fas.py",
    "../_base_/protocols/ocim_leave_m.py",
    "../_base_/schedules/mvp_fas.py",
]

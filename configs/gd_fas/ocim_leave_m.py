_base_ = [
    "../_base_/models/gd_fas.py",
    "../_base_/protocols/ocim_leave_m.py",
    "../_base_/schedules/gd_fas.py",
]

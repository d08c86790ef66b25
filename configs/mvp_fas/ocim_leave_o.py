_base_ = [
    "../_base_/models/mvp_fas.py",
    "../_base_/protocols/ocim_leave_o.py",
    "../_base_/schedules/mvp_fas.py",
]

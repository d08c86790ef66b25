_base_ = [
    "../_base_/models/sa_fas.py",
    "../_base_/protocols/ocim_leave_c.py",
    "../_base_/schedules/sa_fas.py",
]

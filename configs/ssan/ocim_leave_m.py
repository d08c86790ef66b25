_base_ = [
    "../_base_/models/ssan.py",
    "../_base_/protocols/ocim_leave_m.py",
    "../_base_/schedules/ssan.py",
]

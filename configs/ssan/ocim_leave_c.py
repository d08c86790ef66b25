_base_ = [
    "../_base_/models/ssan.py",
    "../_base_/protocols/ocim_leave_c.py",
    "../_base_/schedules/ssan.py",
]

_base_ = [
    "../_base_/models/cfpl.py",
    "../_base_/protocols/ocim_leave_c.py",
    "../_base_/schedules/cfpl.py",
]

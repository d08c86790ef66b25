_base_ = [
    "../_base_/models/cdcn.py",
    "../_base_/protocols/ocim_leave_m.py",
    "../_base_/schedules/cdcn.py",
]

_base_ = [
    "../_base_/models/cdcn.py",
    "../_base_/protocols/ocim_leave_o.py",
    "../_base_/schedules/cdcn.py",
]

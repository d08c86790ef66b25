_base_ = [
    "../_base_/models/s_adapter.py",
    "../_base_/protocols/ocim_leave_i.py",
    "../_base_/schedules/s_adapter.py",
]

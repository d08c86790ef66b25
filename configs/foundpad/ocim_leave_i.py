_base_ = [
    "../_base_/models/foundpad.py",
    "../_base_/protocols/ocim_leave_i.py",
    "../_base_/schedules/foundpad.py",
]

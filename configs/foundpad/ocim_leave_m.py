_base_ = [
    "../_base_/models/foundpad.py",
    "../_base_/protocols/ocim_leave_m.py",
    "../_base_/schedules/foundpad.py",
]

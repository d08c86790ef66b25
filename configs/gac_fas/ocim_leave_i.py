_base_ = [
    "../_base_/models/gac_fas.py",
    "../_base_/protocols/ocim_leave_i.py",
    "../_base_/schedules/gac_fas.py",
]

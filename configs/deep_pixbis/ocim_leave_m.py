_base_ = [
    "../_base_/models/deep_pixbis.py",
    "../_base_/protocols/ocim_leave_m.py",
    "../_base_/schedules/deep_pixbis.py",
]

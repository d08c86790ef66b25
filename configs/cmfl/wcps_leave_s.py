_base_ = [
    "../_base_/models/cmfl.py",
    "../_base_/protocols/wcps_leave_s.py",
    "../_base_/schedules/cmfl.py",
]

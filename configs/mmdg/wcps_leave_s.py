_base_ = [
    "../_base_/models/mmdg.py",
    "../_base_/protocols/wcps_leave_s.py",
    "../_base_/schedules/mmdg.py",
]

_base_ = [
    "../_base_/models/flex_modal.py",
    "../_base_/protocols/wcps_leave_p.py",
    "../_base_/schedules/flex_modal.py",
]

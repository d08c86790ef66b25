_base_ = "own_data.py"

protocol = dict(
    datasets=dict(synthetic=dict(type="synthetic", cue=None)),  # "depth" or "ir" adds those
    target="tablet",  # the other cameras are webcam, phone and kiosk
    crop=dict(detector=dict(type="WholeImage")),
)

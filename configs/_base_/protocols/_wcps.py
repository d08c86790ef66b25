# The frames of MMDG's benchmark. Dev lists, which it does not use, are the validation data.
_base_ = "_defaults.py"

_frames = dict(start=12, count=3, span=36)  # frames 12, 24 and 36 of a WMCA recording
protocol = dict(
    datasets=dict(
        wmca=dict(type="wmca", mmdg_lists=True),
        cefa=dict(type="cefa", mmdg_lists=True),
        padisi=dict(type="padisi"),
        surf=dict(type="surf", mmdg_lists=True),
    ),
    source_splits=["train", "dev"],
    target_splits=["test"],
    shared_subjects=False,
    per_frame=True,
    train_frames=_frames,
    test_frames=_frames,
)

# The same training, tested on all of WMCA.
_base_ = "flexible_modal.py"

protocol = dict(
    datasets=dict(wmca=dict(type="wmca", mmdg_lists=True)),
    target="wmca",
    target_splits=["train", "dev", "test"],
)

# The flexible-modal benchmark within CASIA-SURF and CeFA: one model, tested in four ways.
_base_ = "_wcps.py"

protocol = dict(
    datasets=dict(
        _delete_=True,
        surf=dict(type="surf", mmdg_lists=True),
        cefa=dict(type="cefa", mmdg_lists=True),
    ),
    test_modalities=[["rgb"], ["rgb", "depth"], ["rgb", "ir"], ["rgb", "depth", "ir"]],
)

# Limited sources: PADISI-Face and CASIA-SURF alone train.
_base_ = "_wcps.py"

protocol = dict(target=["cefa", "wmca"], pool_targets=True)

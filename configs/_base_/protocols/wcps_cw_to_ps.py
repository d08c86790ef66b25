# Limited sources: CeFA and WMCA alone train.
_base_ = "_wcps.py"

protocol = dict(target=["padisi", "surf"], pool_targets=True)

_base_ = "_wcps.py"

protocol = dict(target="surf")

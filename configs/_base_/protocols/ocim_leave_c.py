_base_ = "_ocim.py"

protocol = dict(target="casia")

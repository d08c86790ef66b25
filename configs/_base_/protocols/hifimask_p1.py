_base_ = "_intra.py"

protocol = dict(datasets=dict(hifimask=dict(type="hifimask", protocol=1)))

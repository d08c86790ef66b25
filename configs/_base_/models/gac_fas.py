_base_ = "sa_fas.py"

model = dict(head=dict(type="CosineHead"), losses=dict(contrast=dict(weight=0.2 * 0.1 / 0.07)))

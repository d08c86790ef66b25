# Fewer masks, scenes, lights and sensors train than are tested.
_base_ = "_intra.py"

protocol = dict(datasets=dict(hifimask=dict(type="hifimask", protocol=3)))

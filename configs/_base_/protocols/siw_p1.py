# Poses and expressions: training sees only the first 60 frames of each video.
_base_ = "_intra.py"

protocol = dict(datasets=dict(siw=dict(type="siw")), train_frames=dict(count=8, span=60))

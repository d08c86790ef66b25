# MVP-FAS in minutes on a CPU: simulated cameras, and only CLIP's last block is trained.
_base_ = [
    "../_base_/models/mvp_fas.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo.py",
]

_last = ["backbone.blocks.-1", "backbone.pool"]
train_cfg = dict(stages=dict(main=dict(trainable=[*_last, "prompts", "head", "losses"])))

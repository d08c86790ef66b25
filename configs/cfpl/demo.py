# CFPL in minutes on a CPU: simulated cameras, and only CLIP's last block is read and trained.
_base_ = [
    "../_base_/models/cfpl.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo.py",
]

model = dict(prompts=dict(style=dict(blocks=[-1])))
_last = ["backbone.blocks.-1", "backbone.pool"]
train_cfg = dict(stages=dict(main=dict(trainable=[*_last, "prompts", "head", "losses"])))

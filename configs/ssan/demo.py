# SSAN in minutes on a CPU: simulated cameras, and the ResNet is frozen.
_base_ = [
    "../_base_/models/ssan.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo.py",
]

train_cfg = dict(stages=dict(main=dict(steps=100, trainable=["head", "losses"])))

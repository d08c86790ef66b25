# ViTAF* in minutes on a CPU: simulated cameras, and adapters in the last two blocks.
_base_ = [
    "../_base_/models/vitaf.py",
    "../_base_/protocols/_synthetic_5shot.py",
    "../_base_/schedules/demo_vit.py",
]

model = dict(adapters=dict(ensemble=dict(blocks=[-2, -1]), fwt=dict(blocks=[-2, -1])))
train_cfg = dict(optimizer=dict(lr=1e-3), stages=dict(main=dict(trainable=["adapters"])))

# S-Adapter in minutes on a CPU: simulated cameras, and adapters in the last two blocks.
_base_ = [
    "../_base_/models/s_adapter.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo.py",
]

model = dict(adapters=dict(statistical=dict(blocks=[-2, -1])))
train_cfg = dict(optimizer=dict(lr=1e-3), stages=dict(main=dict(trainable=["adapters", "head"])))

# FoundPAD in minutes on a CPU: simulated cameras, and LoRA in the last block.
_base_ = [
    "../_base_/models/foundpad.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo.py",
]

model = dict(adapters=dict(lora=dict(blocks=[-1])))
train_cfg = dict(
    paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=100))),
    stages=dict(main=dict(trainable=["adapters", "head"])),
)

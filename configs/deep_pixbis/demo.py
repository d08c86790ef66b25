# DeepPixBiS in minutes on a CPU: simulated cameras, 112 pixels, and a DenseNet-121
# whose first block is frozen.
_base_ = [
    "../_base_/models/deep_pixbis.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo.py",
]

model = dict(backbone=dict(name="densenet121.tv_in1k", input_size=112))
train_cfg = dict(
    optimizer=dict(lr=1e-3), stages=dict(main=dict(trainable=["backbone.blocks.-1", "head"]))
)

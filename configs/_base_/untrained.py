# For a model that needs no training, such as an ONNX file. `fastk train` only sets its threshold.
_base_ = ["models/_parts.py", "protocols/own_data.py", "schedules/_defaults.py"]

train_cfg = dict(
    batch_size=32,
    optimizer=dict(type="Adam", lr=1e-3),
    stages=dict(main=dict(steps=0, trainable=[])),
)

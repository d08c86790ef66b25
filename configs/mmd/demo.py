# Domain adaptation in a minute on a CPU: features are aligned with those of the unlabelled target.
_base_ = [
    "../_base_/models/small_resnet.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo_small_resnet.py",
]

model = dict(losses=dict(alignment=dict(type="MMDLoss")))
protocol = dict(unlabeled="test")

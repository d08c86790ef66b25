# Test-time adaptation in a minute on a CPU. Training reads the sources alone.
_base_ = [
    "../_base_/models/small_resnet.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo_small_resnet.py",
]

protocol = dict(test_time_adaptation=dict(type="Tent"))

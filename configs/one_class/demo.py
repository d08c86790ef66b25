# Training on live faces alone, in a minute on a CPU. The spoof class is simulated from them.
_base_ = [
    "../_base_/models/small_resnet.py",
    "../_base_/protocols/synthetic.py",
    "../_base_/schedules/demo_small_resnet.py",
]

protocol = dict(one_class=True)
_attacks = [dict(type=name, probability=0.4) for name in ("SimulatedPrint", "SimulatedReplay")]
augment = dict(
    pipelines=dict(main=[dict(type="Flip"), dict(type="Saturation"), *_attacks]), fixed_views=6
)

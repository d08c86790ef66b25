# CLIP-V with FAS-Aug's simulated attacks, which any config can add to a pipeline.
_base_ = "../clip_v/ocim_leave_o.py"

_attacks = [dict(type="SimulatedPrint"), dict(type="SimulatedReplay")]
augment = dict(pipelines=dict(main=[dict(type="Flip"), dict(type="Saturation"), *_attacks]))

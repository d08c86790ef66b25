# Only depth separates the classes. With cue="ir", only infrared does.
_base_ = "synthetic.py"

protocol = dict(datasets=dict(synthetic=dict(cue="depth")))

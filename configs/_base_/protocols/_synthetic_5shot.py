_base_ = "synthetic.py"

protocol = dict(shots=5)

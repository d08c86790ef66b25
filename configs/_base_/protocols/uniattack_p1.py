# Every kind of attack is seen. The owner's lists put each person in all three splits.
_base_ = "_intra.py"

protocol = dict(datasets=dict(uniattack=dict(type="uniattack", protocol=1)), shared_subjects=True)

_base_ = "flip_it.py"

model = dict(
    losses=dict(
        classification=dict(type="GroupScaledLoss"),
        orthogonal=dict(type="OrthogonalDomainLoss", temperature=0.1, weight=0.8),
        projected=dict(type="ProjectedViewLoss"),
    )
)

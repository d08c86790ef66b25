_base_ = "_clip_vit.py"

model = dict(
    # Its scale is 8 / sqrt(rank), and LoRA divides `alpha` by the rank.
    adapters=dict(lora=dict(type="LoRA", rank=8, alpha=8 * 8**0.5, dropout=0.4)),
    head=dict(type="LinearHead", unit=True),
    losses=dict(classification=dict(type="OneHotLoss")),
)

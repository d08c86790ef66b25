_base_ = "_shared_vit.py"

model = dict(modality_dropout=0.5, head=dict(type="MapFusionHead", fusion="cross_attention"))

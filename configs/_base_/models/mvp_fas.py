_base_ = "_clip_vit.py"

model = dict(
    backbone=dict(projected=False),
    prompts=dict(
        classes=dict(
            type="ParaphrasePrompt",
            spoof=["spoof face", "attack face", "fake face"],
            live=["real face", "bonafide face", "genuine face"],
        )
    ),
    head=dict(type="SlotHead"),
    losses=dict(patches=dict(type="PatchAlignmentLoss")),
)

_base_ = "_clip_vit.py"

model = dict(
    prompts=dict(content=dict(type="ContentPrompt"), style=dict(type="StylePrompt")),
    head=dict(type="PromptGateHead"),
    losses=dict(matching=dict(type="PromptMatchingLoss")),
)

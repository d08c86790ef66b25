# What every model starts from, so that any kind of component can be added to any method.
model = dict(
    text_encoder=dict(),  # the backbone's own
    modalities=None,  # ["rgb"]; or a list that adds "depth", "ir" or both
    modality_dropout=None,  # in training, the probability that an image loses each of those
    adapters=dict(),
    prompts=dict(),
    branches=dict(),
    losses=dict(classification=dict(type="CrossEntropyLoss")),
)

"""The names of the sensors that a model can read."""

from fastk.errors import UserError

RGB, DEPTH, INFRARED = MODALITIES = ("rgb", "depth", "ir")
PIXEL_TARGET = "pixel_target"  # no modality: only a loss reads it
PLANES = (DEPTH, INFRARED, PIXEL_TARGET)  # the one-channel images that go with a colour frame


def parse_modalities(names: object, key: str) -> tuple[str, ...]:
    """Returns `names` in the order of `MODALITIES`. `key` names the setting in errors."""
    if not (isinstance(names, list | tuple) and all(name in MODALITIES for name in names)):
        raise UserError(f"{key} is {names!r}; expected a list of {', '.join(MODALITIES)}.")
    if RGB not in names:
        raise UserError(f"{key} is {names!r}. Add {RGB!r}: the face is detected in that image.")
    return tuple(name for name in MODALITIES if name in names)


def parse_test_modalities(subsets: object) -> dict[str, tuple[str, ...]]:
    """Returns each list in `protocol.test_modalities` by its name, such as "rgb+depth"."""
    if not isinstance(subsets, list | tuple | None):
        raise UserError(f"protocol.test_modalities is {subsets!r}; expected a list of lists.")
    key = "An item of protocol.test_modalities"
    return {"+".join(names): names for names in (parse_modalities(x, key) for x in subsets or ())}

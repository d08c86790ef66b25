"""Users' MMEngine hooks."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from torch import Tensor

from fastk.errors import UserError, suggest_name

# These need MMEngine's loops and data loader. FASLoop implements their functions itself.
UNSUPPORTED_HOOKS = {
    "CheckpointHook",
    "DistSamplerSeedHook",
    "LoggerHook",
    "ParamSchedulerHook",
    "RuntimeInfoHook",
}


def build_hooks(configs: Sequence[Mapping[str, Any]]) -> list[Hook]:
    """Builds the hooks of `custom_hooks`. Each config has a `type`, and may have a `priority`."""
    hooks = []
    for config in configs:
        if not isinstance(config, Mapping) or "type" not in config:
            raise UserError(f"A hook is configured as dict(type=...), not as {config!r}.")
        options = {**config}
        name = config["type"]
        if name in UNSUPPORTED_HOOKS:
            raise UserError(f"fastk's loop does the work of {name}; train_cfg holds its settings.")
        if isinstance(name, str) and HOOKS.get(name) is None:
            suggestion = suggest_name(name, HOOKS.module_dict.keys() - UNSUPPORTED_HOOKS)
            raise UserError(f"No hook is named '{name}'. {suggestion}")
        priority = options.pop("priority", None)
        try:
            hook = HOOKS.build(options)
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"Invalid options for {name}: {error}") from None
        if priority is not None:
            hook.priority = priority
        hooks.append(hook)
    return hooks


class StateAdapter:
    """Saves a hook's or a step's `state_dict`, or without one, its tensors and changed numbers."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._initial_attributes = {**vars(owner)}

    def state_dict(self) -> dict[str, Any]:
        if hasattr(self.owner, "state_dict"):
            return self.owner.state_dict()
        return {
            name: value
            for name, value in vars(self.owner).items()
            if isinstance(value, Tensor)
            or (isinstance(value, int | float) and value != self._initial_attributes.get(name))
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if hasattr(self.owner, "load_state_dict"):
            self.owner.load_state_dict(state)
        else:
            vars(self.owner).update(state)

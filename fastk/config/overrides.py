"""Applies `--cfg-options` to a training config."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastk import registry
from fastk.runtime.overrides import ConfigEditor


class TrainingConfigEditor(ConfigEditor):
    """Validates overrides against the registries, torch's optimizers and schedulers, and stages."""

    def find_component(
        self, type_name: object, keys: Sequence[str]
    ) -> tuple[Callable[..., Any] | None, Sequence[str]]:
        return registry.find_component(type_name, keys)

    def find_class(self, type_name: object, keys: Sequence[str]) -> Callable[..., Any] | None:
        if not keys or keys[-1] not in ("optimizer", "scheduler"):
            return super().find_class(type_name, keys)
        from torch import optim

        module = optim if keys[-1] == "optimizer" else optim.lr_scheduler
        return getattr(module, str(type_name), None)

    def accepts_new_keys(self, keys: Sequence[str]) -> bool:
        match keys:
            case ["train_cfg", "stages", _, *_] | ["train_cfg", "clip_grad" | "paramwise_cfg", *_]:
                return True
        return False


def apply_overrides(config: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Sets dotted keys in place. See `ConfigEditor.apply_overrides`."""
    TrainingConfigEditor().apply_overrides(config, overrides)

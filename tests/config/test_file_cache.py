"""Reusing parsed shipped configs never changes what a config loads as."""

from pathlib import Path

import pytest
from mmengine.config import Config

from fastk.config import loading

CONFIG = "ccpe/ocim_leave_o"


def test_repeated_load_matches_mmengine_after_mutation():
    expected = Config.fromfile(loading.SHIPPED_CONFIG_DIRECTORY / f"{CONFIG}.py").to_dict()
    for protocol in (None, "ocim_leave_c", None):
        config = loading.load_config(CONFIG, protocol=protocol)
        assert config.to_dict()["model"] == expected["model"]
        assert (config.to_dict()["protocol"] == expected["protocol"]) == (protocol is None)
        config.train_cfg.stages.main.trainable.clear()
        config.model.head.clear()


@pytest.mark.parametrize(
    "source", ["seed = {}", 'seed = "{{{{$SEED:0}}}}"', 'seed = __import__("os").environ["SEED"]']
)
def test_changed_base_is_read_again(monkeypatch, source):
    monkeypatch.setattr(loading, "SHIPPED_CONFIG_DIRECTORY", Path.cwd())
    Path("child.py").write_text('_base_ = "middle.py"')
    Path("middle.py").write_text('_base_ = "base.py"')
    for seed in (1, 2):
        Path("base.py").write_text(source.format(seed))
        monkeypatch.setenv("SEED", str(seed))
        assert int(loading._read_config(Path("child.py").absolute()).seed) == seed

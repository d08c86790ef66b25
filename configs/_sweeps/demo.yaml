# Four methods on CLIP's frozen image encoder, whose features are computed once: minutes on a CPU.
title: Four methods on four simulated cameras
seeds: [0, 1]
grid:
  protocol.target: [webcam, phone, kiosk, tablet]
options: {train_cfg.val_interval: 10, train_cfg.log_interval: 5, train_cfg.stages.main.steps: 40}
methods:
  - name: Zero-shot CLIP
    config: clip/demo
    options: {train_cfg.stages.main.steps: 0, train_cfg.stages.main.trainable: []}
  - name: CLIP-V
    config: clip_v/demo
    options: {train_cfg.stages.main.trainable: [head], train_cfg.optimizer.lr: 1e-2}
  - name: CoOp
    config: coop/demo
    options: {train_cfg.stages.main.trainable: [prompts], train_cfg.optimizer.lr: 2e-3}
  - {name: CCPE, config: ccpe/demo, options: {train_cfg.batch_size: 8}}

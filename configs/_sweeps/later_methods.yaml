# Each method with the settings of its release. Those that differ by target were tuned on it.
title: Later methods on OCIM, with their releases' settings
protocols: ["ocim_leave_?"]
methods:
  - {name: SSAN-R, config: ssan/ocim_leave_o}
  - {name: SA-FAS, config: sa_fas/ocim_leave_o, protocols: ["ocim_leave_[cim]"]}
  - name: SA-FAS
    config: sa_fas/ocim_leave_o
    protocols: [ocim_leave_o]
    options: {train_cfg.stages.main.epochs: 300, train_cfg.scheduler.step_size: 120}
  - name: GAC-FAS
    config: gac_fas/ocim_leave_o
    protocols: [ocim_leave_o]
    options: {train_cfg.stages.main.epochs: 149}
  - name: GAC-FAS
    config: gac_fas/ocim_leave_o
    protocols: [ocim_leave_i]
    options: {train_cfg.stages.main.epochs: 49, model.losses.contrast.weight: 0.14286}
  - name: GAC-FAS
    config: gac_fas/ocim_leave_o
    protocols: [ocim_leave_m]
    options:
      train_cfg.stages.main.epochs: 19
      train_cfg.stages.main.step.start: 1
      train_cfg.scheduler.step_size: 5
      train_cfg.sampler.type: BalancedSampler
  - name: GAC-FAS
    config: gac_fas/ocim_leave_o
    protocols: [ocim_leave_c]
    options:
      train_cfg.stages.main.epochs: 79
      train_cfg.stages.main.step.start: 1
      train_cfg.scheduler.step_size: 5
      train_cfg.optimizer.lr: 0.01
      train_cfg.optimizer.weight_decay: 5e-4
  - {name: S-Adapter, config: s_adapter/ocim_leave_o}
  - {name: FoundPAD, config: foundpad/ocim_leave_o}
  - {name: CFPL, config: cfpl/ocim_leave_o}
  - {name: MVP-FAS, config: mvp_fas/ocim_leave_o}
  - {name: GD-FAS, config: gd_fas/ocim_leave_o, protocols: ["ocim_leave_[cm]"]}
  - name: GD-FAS
    config: gd_fas/ocim_leave_o
    protocols: [ocim_leave_i]
    options: {model.losses.orthogonal.temperature: 1.1}
  - name: GD-FAS
    config: gd_fas/ocim_leave_o
    protocols: [ocim_leave_o]
    options: {model.losses.orthogonal.temperature: 1.0}

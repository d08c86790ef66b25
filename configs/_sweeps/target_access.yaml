# What unlabelled target data adds, and what training without attacks costs, for one small model.
title: Access to the target, and to attacks
seeds: [0, 1, 2]
metrics: [hter, auc]
methods:
  - {name: Sources alone, config: tent/demo, options: {protocol.test_time_adaptation: null}}
  - {name: MMD, config: mmd/demo}
  - {name: TENT, config: tent/demo}
  - name: TENT with stored statistics
    config: tent/demo
    options: {protocol.test_time_adaptation.batch_statistics: false}
  - {name: Simulated attacks, config: one_class/demo}

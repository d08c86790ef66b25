# Draw it with: fastk visualize shots work_dirs/vitaf_figure2
title: "ViTAF's supplement, Figure 2: more shots"
methods:
  - {name: ViTAF*, config: vitaf/ocim_leave_o, protocols: ["ocim_leave_?_celeba"]}
  - name: ViTAF*
    config: vitaf/ocim_leave_o
    protocols: ["wcs_leave_?_celeba"]
    options: {protocol.validation: null}  # the paper's training set, which leaves only the oracle
options: {protocol.shots_from: train}
grid:
  protocol.shots: [5, 10, 20, 50, 100, all]

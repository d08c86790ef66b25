title: "CCPE, Table I: OCIM"
protocols: ["ocim_leave_?"]
methods:
  - {name: SA-FAS, config: sa_fas/ocim_leave_o}
  - {name: S-Adapter, config: s_adapter/ocim_leave_o}
  - {name: CLIP-V, config: clip_v/ocim_leave_o}
  - {name: CLIP, config: clip/ocim_leave_o}
  - {name: CoOp, config: coop/ocim_leave_o}
  - {name: CoCoOp, config: cocoop/ocim_leave_o}
  - {name: CCPE, config: ccpe/ocim_leave_o}
  - {name: ViTAF*, config: vitaf/ocim_leave_o, protocols: ["ocim_leave_?_celeba_5shot"]}
  - {name: FLIP-MCL, config: flip_mcl/ocim_leave_o, protocols: ["ocim_leave_?_celeba"]}
  - {name: CCPE, config: ccpe/ocim_leave_o, protocols: ["ocim_leave_?_celeba"]}

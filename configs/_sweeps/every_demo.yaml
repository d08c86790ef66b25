# Every method at its demo size. With --data, on your own captures, whose test split is the target.
title: Every method at its demo size
seeds: [0, 1, 2]
metrics: [hter, auc]
methods:
  - name: Zero-shot CLIP
    config: clip/demo
    options: {train_cfg.stages.main.steps: 0, train_cfg.stages.main.trainable: []}
  - {name: CLIP-V, config: clip_v/demo}
  - {name: CLIP, config: clip/demo}
  - {name: CoOp, config: coop/demo}
  - {name: CoCoOp, config: cocoop/demo}
  - {name: FLIP-V, config: flip_v/demo}
  - {name: FLIP-IT, config: flip_it/demo}
  - {name: FLIP-MCL, config: flip_mcl/demo}
  - {name: ViT, config: vit/demo}
  - {name: ViTF, config: vitf/demo}
  - {name: ViTAF*, config: vitaf/demo, options: {protocol.shots: null}}
  - {name: SSDG, config: ssdg/demo}
  - {name: SSAN, config: ssan/demo}
  - {name: SA-FAS, config: sa_fas/demo}
  - {name: GAC-FAS, config: gac_fas/demo}
  - {name: S-Adapter, config: s_adapter/demo}
  - {name: FoundPAD, config: foundpad/demo}
  - {name: CFPL, config: cfpl/demo}
  - {name: MVP-FAS, config: mvp_fas/demo}
  - {name: GD-FAS, config: gd_fas/demo}
  - {name: CDCN, config: cdcn/demo}
  - {name: DeepPixBiS, config: deep_pixbis/demo}
  - name: CLIP-V with FAS-Aug
    config: clip_v/demo
    options:
      augment.pipelines.main:
        [{type: Flip}, {type: Saturation}, {type: SimulatedPrint}, {type: SimulatedReplay}]
  - {name: CCPE, config: ccpe/demo}

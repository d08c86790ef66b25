# Do CCPE's captions help? Give it whole frames with --data, since a face crop has no surroundings.
title: CCPE's captions and its Eq. 7
seeds: [0, 1, 2]
metrics: [hter, auc]
methods:
  - {name: Tight crop, config: ccpe/demo}
  - {name: Shuffled, config: ccpe/demo, options: {shuffle_captions: true}}
  - {name: Cross-modal Eq. 7, config: ccpe/demo, options: {model.head.modality.cross_modal: true}}
  - {name: Whole frame, config: ccpe/demo, options: {caption_view: frame}}
  - name: Whole frame, shuffled
    config: ccpe/demo
    options: {caption_view: frame, shuffle_captions: true}
  - name: Whole frame, cross-modal Eq. 7
    config: ccpe/demo
    options: {caption_view: frame, model.head.modality.cross_modal: true}
  - {name: Wide crop, config: ccpe/demo, options: {caption_view: 2.7}}

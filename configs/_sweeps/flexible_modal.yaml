# Its ACER pools the attacks, and so is `hter` within the datasets and `hter_at_half` on WMCA.
title: The flexible-modal benchmark
protocols: [flexible_modal, flexible_modal_to_w]
metrics: [hter, tpr_at_fpr01, hter_at_half, tpr_at_fpr1]
options: {evaluators: {flexible_modal: {type: FlexibleModal}}}
methods:
  - name: Cross-attention
    config: flex_modal/flexible_modal
    options: {model.head.fusion: cross_attention, model.modality_dropout: null}
  - name: Cross-attention with DropModal
    config: flex_modal/flexible_modal
    options: {model.head.fusion: cross_attention}
  - name: Concatenation
    config: flex_modal/flexible_modal
    options: {model.head.fusion: concatenation, model.modality_dropout: null}
  - name: Concatenation with DropModal
    config: flex_modal/flexible_modal
    options: {model.head.fusion: concatenation}
  - name: Squeeze-and-excitation
    config: flex_modal/flexible_modal
    options: {model.head.fusion: squeeze_excitation, model.modality_dropout: null}
  - name: Squeeze-and-excitation with DropModal
    config: flex_modal/flexible_modal
    options: {model.head.fusion: squeeze_excitation}

title: "MMDG's fixed-modality protocol"
protocols: ["wcps_leave_?"]
metrics: [hter, auc]
methods:
  - name: ViT
    config: vit/ocim_leave_o
    options: &early_fusion {model.modalities: [rgb, depth, ir]}
  - {name: CMFL, config: cmfl/wcps_leave_w}
  - {name: MMDG, config: mmdg/wcps_leave_w}
  - {name: FLIP, config: flip_mcl/wcs_leave_w, options: *early_fusion}

title: "MMDG's limited-source protocol"
protocols: [wcps_cw_to_ps, wcps_ps_to_cw]
metrics: [hter, auc]
methods:
  - name: ViT
    config: vit/ocim_leave_o
    options: &early_fusion {model.modalities: [rgb, depth, ir]}
  - {name: CMFL, config: cmfl/wcps_leave_w}
  - {name: MMDG, config: mmdg/wcps_leave_w}
  - {name: FLIP, config: flip_mcl/wcs_leave_w, options: *early_fusion}

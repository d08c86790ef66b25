site_name: fastk
site_description: Face anti-spoofing on cameras never seen in training
strict: true
theme:
  name: readthedocs
  highlightjs: false  # which would load from another site
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks:
  - docs/notebooks.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - Start: index.md
  - Tutorials:
      - Your first run: tutorials/first-run.md
      - A new method: tutorials/new-method.md
      - fastk in a notebook: tutorials/notebook.ipynb
  - How-to guides:
      - Use your own data: how-to/own-data.md
      - Use depth and infrared: how-to/sensors.md
      - Audit your data: how-to/audit.md
      - Deploy a detector: how-to/deploy.md
      - Put it in front of a recogniser: how-to/integrate.md
      - Fine-tune a model: how-to/fine-tune.md
      - Change the step, sampler or labels: how-to/custom-training.md
      - Use another backbone: how-to/backbones.md
      - Bring in other people's models: how-to/other-models.md
      - Choose a captioner: how-to/captions.md
      - Write a plugin: how-to/plugins.md
      - Run sweeps and make reports: how-to/sweeps.md
      - Draw figures: how-to/figures.md
      - Log to TensorBoard or W&B: how-to/logging.md
      - Resume a run: how-to/resume.md
      - Several GPUs and Slurm: how-to/multi-gpu.md
      - Work without a network: how-to/offline.md
  - Reference:
      - Commands: reference/commands.md
      - Config keys: reference/config.md
      - Python API: reference/api.md
      - Component contracts: reference/components.md
      - Hooks: reference/hooks.md
      - Methods:
          - Overview: methods/index.md
          - CCPE: methods/ccpe.md
          - CCPE without a captioner: methods/ccpe_without_captioner.md
          - ViT and ViTAF: methods/vitaf.md
          - CoOp and CoCoOp: methods/coop.md
          - CLIP: methods/clip.md
          - FLIP: methods/flip.md
          - SSDG: methods/ssdg.md
          - CDCN: methods/cdcn.md
          - DeepPixBiS: methods/deep_pixbis.md
          - SSAN-R: methods/ssan.md
          - SA-FAS: methods/sa_fas.md
          - GAC-FAS: methods/gac_fas.md
          - S-Adapter: methods/s_adapter.md
          - FoundPAD: methods/foundpad.md
          - CFPL: methods/cfpl.md
          - MVP-FAS: methods/mvp_fas.md
          - GD-FAS: methods/gd_fas.md
          - Early fusion: methods/early_fusion.md
          - FAS-Aug: methods/fas_aug.md
          - Flex-Modal: methods/flex_modal.md
          - CMFL: methods/cmfl.md
          - MMDG: methods/mmdg.md
          - MMD, TENT and live faces alone: methods/adaptation.md
      - The pretrained detectors: reference/pretrained.md
      - The recommended recipe: reference/recipe.md
      - Public datasets: reference/datasets.md
      - Protocols: reference/protocols.md
      - Files and face crops: reference/preprocessing.md
      - The cache: reference/cache.md
      - Evaluation: reference/evaluation.md
      - Reports: reference/reports.md
      - Run folders: reference/run-folders.md
      - Deployment commands: reference/deployment.md
      - Watching a camera: reference/watch.md
      - The service: reference/service.md
      - The challenge: reference/challenge.md
      - The decision rule: reference/decision-rule.md
      - Speed: reference/speed.md
      - Architecture: reference/architecture.md

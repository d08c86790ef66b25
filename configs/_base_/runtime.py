# Defaults under every config; none has to inherit this file.
name = None  # the run's name; by default, the config's folder and file name
seed = 0
device = None  # by default CUDA, else Apple's MPS, else the CPU
data_root = "data"
work_dir = None  # by default, a new folder in work_dirs/
resume = False
share_weights = None  # a folder through which runs share their frozen weights; a sweep sets it
load_from = None  # a run folder whose weights start this one
train_cfg = dict(  # a stage may set any of these for itself
    scheduler=dict(),  # a constant rate
    warmup=None,  # a number of steps
    paramwise_cfg=dict(),
    clip_grad=dict(),
    step=dict(),  # GradientStep
    sampler=dict(),  # BalancedSampler
)

augment = dict(pipelines=dict(main=[]), fixed_views=None)
cross_validation = None  # the largest number of folds, which replace held-out validation data
min_threshold = None  # the threshold, which validation data may only raise
limits = None  # on a face's quality, below which the label is retry
live_only = None  # True if the model works untrained, and so takes live captures alone
trust_labels = None  # True accepts labels that the starting detector contradicts
captioner = None
caption_view = None  # the model's crop; or a number that enlarges the face's box; or "frame"
shuffle_captions = False
evaluators = dict()  # besides the standard ones

custom_hooks = []
visualizer = dict(type="Visualizer", vis_backends=[dict(type="LocalVisBackend")])

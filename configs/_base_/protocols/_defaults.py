# Every option is named here, so that --cfg-options can set it. See docs/reference/protocols.md.
protocol = dict(
    datasets=dict(),
    column_synonyms=True,  # a manifest's person_id is its subject, and so on
    target=None,  # the test split; or a domain to leave out; or a list of them
    sources=None,  # every other domain; or a list of those that train
    pool_targets=None,  # True tests a list of targets as one set
    source_splits=None,  # all of them; or a list, such as ["train", "dev"]
    target_splits=["train", "test"],
    target_attacks=[],  # all of them
    unseen_attack=None,  # a species, or a list of them
    unlabeled=None,  # target data that training may read without labels: "test", "train" or a path
    test_time_adaptation=dict(),  # such as dict(type="Tent")
    test_modalities=None,  # lists of modalities, such as [["rgb"], ["rgb", "depth"]]
    one_class=None,  # True trains and validates on live samples alone
    one_class_bpcer=None,  # the fraction of live clips that its threshold rejects; by default 0.05
    validation=0.2,  # the fraction held out of training, if there is no dev split
    train_on_dev=False,
    shared_subjects=True,
    per_frame=False,
    shots=None,  # per class: a number, or "all"
    shot_seed=None,
    shots_from="test",
    reserved=0,  # clips per class that leave the test set, with or without shots
    fold_over=None,  # an option that takes each of fold_values in turn, unless it is set
    fold_values=[],
    train_frames=dict(start=0, count=8),
    test_frames=dict(start=0, count=8),
    crop=dict(detector=dict(type="YuNet"), margin=0.37, no_face="reject"),
)

# One training on CelebA-Spoof, tested on each other dataset. To test on fewer, shorten `target`.
_base_ = "_intra.py"

_targets = dict(
    msu=dict(type="msu"),
    casia=dict(type="casia"),
    replay=dict(type="replay"),
    oulu=dict(type="oulu"),
    wmca=dict(type="wmca"),
    cefa=dict(type="cefa", frames=2),
    surf=dict(type="surf"),
    siw=dict(type="siw"),
    siw_mv2=dict(type="siw_mv2"),
    rose=dict(type="rose"),
    hifimask=dict(type="hifimask", frames=2),
    uniattack=dict(type="uniattack"),
)
protocol = dict(
    datasets=dict(celeba=dict(type="celeba", per_class=40_000), **_targets),
    sources=["celeba"],
    target=list(_targets),
    test_frames=dict(start=6, count=2),
)

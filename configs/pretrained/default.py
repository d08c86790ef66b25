# A detector that needs no training. docs/reference/pretrained.md says how its constants were set.
_base_ = [
    "../_base_/models/_parts.py",
    "../_base_/protocols/own_data.py",
    "../_base_/schedules/_defaults.py",
]

_minifasnet = dict(type="MiniFASNet", classifier=True)
model = dict(
    backbone=dict(
        type="OpenClipViT", name="ViT-B-32-quickgelu", pretrained="clip_vit_b32.safetensors"
    ),
    branches=dict(
        wide=dict(scale=8.0),  # CLIP again, on most of the frame
        near=dict(
            scale=2.7,
            backbone=dict(_minifasnet, variant="V2", pretrained="2.7_80x80_MiniFASNetV2.pth"),
        ),
        far=dict(
            scale=4.0,
            backbone=dict(_minifasnet, variant="V1SE", pretrained="4_0_0_80x80_MiniFASNetV1SE.pth"),
        ),
        spectrum=dict(backbone=dict(type="ScreenGridDetector")),
    ),
    # The sentences describe the scene. CLIP knows little of "a real face" or "a fake face".
    prompts=dict(
        classes=dict(
            type="TemplatePrompt",
            live=[
                "a webcam picture of a person sitting in a room.",
                "a selfie of a person at home.",
                "a person looking at the camera in an office.",
                "a photo of a person standing in front of a wall.",
                "a frame from a video call with a person.",
                "a photo of a person outdoors, looking at the camera.",
                "a person in a dim room, lit from behind.",
                "a close-up of a person's head and shoulders.",
                "a low-quality camera picture of a person.",
                "a person holding an identity card next to their face.",
            ],
            spoof=[
                "a hand holding a phone that shows a face.",
                "a smartphone screen showing a photo of a person.",
                "a tablet showing a video of a face.",
                "a photo of a computer monitor that shows a face.",
                "a face on a screen, with glare and moire patterns.",
                "a hand holding a printed photo of a face.",
                "a portrait printed on a sheet of paper.",
                "a picture of a person in a newspaper.",
                "a poster with a person's face on it.",
                "a laptop playing a video of a person.",
            ],
        )
    ),
    head=dict(
        type="SceneTextureHead",
        scenes=["wide"],
        grids=["spectrum"],
        grid=4.0,
        scene=2.3,
        texture=0.8,
        offset=-5.4,
    ),
)
# The margin is wide enough to show a screen's edge, or a hand.
protocol = dict(crop=dict(margin=1.2, remove_overlays=True))
live_only = True
limits = dict(
    turned=0.001,
    scene_hidden=3.0,
    too_close=1.15,
    cut_off=0.8,
    too_small=40,
    too_dark=30,
    too_bright=20,
    occluded=0.42,
    blurred=0.018,
    low_resolution=200,
    no_color=5,
    background_blurred=0.17,
)
train_cfg = dict(  # training it only sets the threshold, on your validation data
    batch_size=32, optimizer=dict(type="SGD"), stages=dict(main=dict(steps=0, trainable=[]))
)

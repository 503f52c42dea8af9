"""Scenes in the layout of NeRF's Blender set."""

import json

from PIL import Image


def write_split(folder, split, views, suffix=""):
    (folder / split).mkdir()
    frames = []
    for number, (image, pose) in enumerate(zip(views.images, views.poses, strict=True)):
        Image.fromarray(image.numpy()).save(folder / split / f"r_{number}.png")
        frames.append(
            {"file_path": f"./{split}/r_{number}{suffix}", "rotation": 0.1, "transform_matrix": pose.tolist()}
        )
    transforms = {"camera_angle_x": views.field_of_view, "frames": frames}
    (folder / f"transforms_{split}.json").write_text(json.dumps(transforms))

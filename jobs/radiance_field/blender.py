"""Reads scenes laid out like NeRF's synthetic Blender set: `transforms_SPLIT.json` beside the pictures it lists."""

import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from jobs.radiance_field.views import Views
from launcher import UserError

Row = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class Frame(BaseModel):
    file_path: str
    transform_matrix: tuple[Row, Row, Row, Row]

    def picture(self, folder: Path) -> Path:
        """The original set leaves out the extension; later ones write it."""
        path = folder / self.file_path
        return path if path.is_file() else folder / f"{self.file_path}.png"


class Transforms(BaseModel):
    camera_angle_x: float = Field(gt=0, lt=math.pi)
    frames: list[Frame] = Field(min_length=1)


def held_out_split(folder: Path) -> str | None:
    return next((split for split in ("val", "test") if (folder / f"transforms_{split}.json").exists()), None)


def read_transforms(folder: Path, split: str) -> Transforms:
    """The cameras of a split, having checked that their pictures exist."""
    path = folder / f"transforms_{split}.json"
    try:
        transforms = Transforms.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Point params.scene at the folder that holds this file.") from None
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the file"
        raise UserError(f"{path}: correct {key}. {first['msg']}.") from None
    for frame in transforms.frames:
        if not frame.picture(folder).is_file():
            raise UserError(f"{path} lists {frame.picture(folder)}, which is missing. Restore it or remove its frame.")
    return transforms


def _read_picture(path: Path, downscale: int) -> np.ndarray:
    """RGB, over white where the picture is transparent."""
    try:
        with Image.open(path) as image:
            rgb = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except OSError as error:
        raise UserError(f"{path} cannot be read as a picture ({error}). Replace it or remove its frame.") from None
    return np.asarray(rgb.reduce(downscale))


def read_views(folder: Path, split: str, downscale: int = 1) -> Views:
    transforms = read_transforms(folder, split)
    paths = [frame.picture(folder) for frame in transforms.frames]
    images = [_read_picture(path, downscale) for path in paths]
    for path, image in zip(paths, images, strict=True):
        if image.shape != images[0].shape:
            raise UserError(f"{path} differs in size from {paths[0]}. Give all pictures of a split one size.")
    poses = torch.tensor([frame.transform_matrix for frame in transforms.frames])
    return Views(torch.from_numpy(np.stack(images)), poses, transforms.camera_angle_x)

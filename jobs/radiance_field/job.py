"""The radiance field as a launcher job."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from pydantic import Field as Setting
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.data import Dataset

from jobs.radiance_field.blender import held_out_split, read_transforms, read_views
from jobs.radiance_field.field import Field, OccupancyGrid, render
from jobs.radiance_field.procedural import procedural_views
from jobs.radiance_field.views import RandomRays, Rays, Views, WholeViews
from launcher import DynamicBatchSize, Job, Output

RAYS_PER_CHUNK = 4096


class RadianceField(Job):
    """A batch is `train.batch_size` views. The controller sets how many rays of each the next step renders."""

    class Params(Job.Params):
        scene: Path | None = None  # a folder of views, or else the procedural scene
        downscale: PositiveInt = 1  # the factor by which to shrink the views
        bound: PositiveFloat = 1.5  # the scene lies within this distance of the origin along each axis
        resolutions: tuple[PositiveInt, ...] = Setting(default=(16, 64), min_length=1)  # a side of each grid
        features: PositiveInt = 4  # at each point of a grid
        width: PositiveInt = 32  # hidden units in each MLP
        steps_per_ray: PositiveInt = 96  # points along a ray, before empty ones are skipped
        occupancy_resolution: PositiveInt = 48
        refresh_every_steps: PositiveInt = 16  # of the occupancy grid
        points_per_step: PositiveInt = 2**15  # the target of the dynamic batch size, over all ranks
        max_rays_per_view: PositiveInt = 1024

    params: Params

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.field = Field(params.resolutions, params.features, params.width)
        self.occupancy = OccupancyGrid(params.occupancy_resolution)
        most = params.max_rays_per_view
        self.rays_per_view = DynamicBatchSize(
            "points", target=params.points_per_step, initial=min(32, most), maximum=most
        )

    @classmethod
    def check_data(cls, params: Params) -> None:
        if params.scene is not None:
            for split in filter(None, ["train", held_out_split(params.scene)]):
                read_transforms(params.scene, split)

    def views(self, split: str) -> Views:
        if self.params.scene is None:
            return procedural_views(split, self.params.downscale)
        return read_views(self.params.scene, split, self.params.downscale)

    def train_data(self) -> Dataset:
        return RandomRays(self.views("train"), self.params.max_rays_per_view)

    def val_data(self) -> Mapping[str, Dataset]:
        split = "val" if self.params.scene is None else held_out_split(self.params.scene)
        return {"unseen": WholeViews(self.views(split))} if split else {}

    def parameter_groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        mlp = [*self.field.geometry.parameters(), *self.field.colour.parameters()]
        return {"grid": self.field.grids.parameters(), "mlp": mlp}

    def after_step(self) -> None:
        if self.progress.step % self.params.refresh_every_steps == 0:
            self.occupancy.refresh(self.field.density)

    def forward(self, batch: Rays) -> Output:
        if self.training:
            batch = Rays(*(part[:, : self.rays_per_view.size] for part in batch))
        origins = (batch.origin / (2 * self.params.bound) + 0.5).flatten(0, -2).split(RAYS_PER_CHUNK)
        directions = batch.direction.flatten(0, -2).split(RAYS_PER_CHUNK)
        chunks = [
            render(self.field, self.occupancy, origin, direction, self.params.steps_per_ray, jitter=self.training)
            for origin, direction in zip(origins, directions, strict=True)
        ]
        colour = torch.cat([colour for colour, _ in chunks]).view_as(batch.colour)
        error = (colour - batch.colour).square().flatten(1).mean(1)
        return Output(
            losses={"colour": error.mean()},
            metrics={"psnr": -10 * error.detach().clamp(min=1e-10).log10().mean()},
            predictions=colour.detach(),
            counts={"rays": colour.numel() // 3, "points": sum(points for _, points in chunks)},
        )

    def preview(self, batch: Rays, output: Output) -> Mapping[str, Tensor]:
        """Up to four views: the true pictures above, the rendered ones below."""
        rows = [torch.cat(images[:4].unbind(), 1) for images in (batch.colour, output.predictions)]
        return {"views": torch.cat(rows).clamp(0, 1).cpu()}

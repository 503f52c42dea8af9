"""The sizes and switches of STrajNet. The defaults are the published model's sizes."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from jobs.occupancy_flow.models.base import Model


class ModelParams(Model.Params):
    width: PositiveInt = 96  # channels of the encoder's first stage
    depths: tuple[PositiveInt, PositiveInt, PositiveInt] = (2, 2, 2)  # Swin blocks in each stage
    heads: tuple[PositiveInt, PositiveInt, PositiveInt] = (3, 6, 12)
    window: PositiveInt = 8  # the largest side of an attention window
    actor_width: PositiveInt = 64  # of each head of the trajectory encoder
    cross_width: PositiveInt = 128  # of the cross-attention
    # Channels at 1/8, 1/4, 1/2 and all of the output resolution.
    decoder_widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (192, 128, 96, 48)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    drop_path: float = Field(default=0.1, ge=0, lt=1)  # stochastic depth at the last Swin block
    flow_attention: bool = True  # the authors' training script leaves it out
    pedestrians_and_cyclists: bool = True  # embeds their history too, which the published code stores and never reads

    @property
    def widths(self) -> tuple[int, int, int]:
        """The channels of the encoder's three stages."""
        return self.width, 2 * self.width, 4 * self.width

    @model_validator(mode="after")
    def _heads_divide_widths(self) -> Self:
        if any(width % heads for width, heads in zip(self.widths, self.heads, strict=True)):
            raise ValueError(f"heads {self.heads} must divide the stages' widths {self.widths}, which follow `width`")
        return self


class SmallParams(ModelParams):
    """Sized for a CPU and a grid of 64 x 64 cells."""

    width: PositiveInt = 16
    depths: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 2)
    heads: tuple[PositiveInt, PositiveInt, PositiveInt] = (1, 2, 4)
    window: PositiveInt = 4
    actor_width: PositiveInt = 8
    cross_width: PositiveInt = 24
    decoder_widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (32, 24, 12, 8)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    drop_path: float = Field(default=0.0, ge=0, lt=1)

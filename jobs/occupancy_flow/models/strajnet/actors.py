"""The trajectory encoder, and the cross-attention that brings its actors onto the grid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jobs.occupancy_flow.models.strajnet.settings import ModelParams
from jobs.occupancy_flow.raster.actors import APPROACHING_ACTORS, NEAR_ACTORS

SEGMENTS = (NEAR_ACTORS, APPROACHING_ACTORS)
STATE, KINDS = 5, 3
# Typical sizes of x, y (m), vx, vy (m/s) and yaw, which bring all five near the unit range.
STATE_SCALE = (20.0, 20.0, 10.0, 10.0, 1.0)
EPS = 1e-3


class Attention(nn.Module):
    """Multi-head attention from `x`, [batch, n, width], to the `valid` rows of `context`, [batch, m, width]."""

    def __init__(self, width: int, heads: int, head_width: int, out_width: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.query = nn.Linear(width, heads * head_width, bias=False)
        self.key_value = nn.Linear(width, 2 * heads * head_width, bias=False)
        self.out = nn.Linear(heads * head_width, out_width)

    def forward(self, x: Tensor, context: Tensor, valid: Tensor) -> Tensor:
        query = self.query(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
        key, value = self.key_value(context).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        # Some kernels give NaN when every key is masked. Such a context is all padding, so it may as well be read.
        mask = (valid | ~valid.any(1, keepdim=True))[:, None, None]
        x = F.scaled_dot_product_attention(query, key, value, mask, self.dropout if self.training else 0.0)
        return self.out(x.transpose(1, 2).flatten(2))


class AttentionBlock(nn.Module):
    """Attention, then an MLP between two norms. The caller adds the residual."""

    def __init__(self, width: int, heads: int, head_width: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(width, heads, head_width, inner, dropout)
        self.mlp = nn.Sequential(
            nn.LayerNorm(inner, EPS),
            nn.Linear(inner, 4 * inner),
            nn.ELU(),
            nn.Dropout(dropout),
            nn.Linear(4 * inner, width),
            nn.Dropout(dropout),
            nn.LayerNorm(width, EPS),
        )

    def forward(self, x: Tensor, context: Tensor, valid: Tensor) -> Tensor:
        return self.mlp(self.attention(x, context, valid))


def cross_attention(params: ModelParams) -> AttentionBlock:
    """The block with which one waypoint's cells query the actors."""
    return AttentionBlock(params.widths[2], 3, max(params.cross_width // 3, 1), params.cross_width, params.dropout)


class TrajectoryEncoder(nn.Module):
    """From tracks, [batch, actors, steps, 8], and their validity to one vector for each actor."""

    state_scale: Tensor

    def __init__(self, params: ModelParams) -> None:
        super().__init__()
        narrow, width = params.actor_width, params.widths[2]
        self.register_buffer("state_scale", torch.tensor(STATE_SCALE), persistent=False)
        self.embed_state = nn.Sequential(nn.Linear(STATE, narrow), nn.ELU())
        self.embed_kind = nn.Linear(KINDS, narrow, bias=False)
        self.over_steps = Attention(narrow, 4, narrow, 5 * narrow, params.dropout)
        self.summarise = nn.Sequential(nn.Linear(6 * narrow, width), nn.ELU())
        self.segments = nn.Parameter(0.1 * torch.randn(2, width))
        self.over_actors = AttentionBlock(width, 6, narrow, width, params.dropout)
        self.norm_near, self.norm_approaching = nn.LayerNorm(width, EPS), nn.LayerNorm(width, EPS)

    def _encode_tracks(self, tracks: Tensor, valid: Tensor) -> Tensor:
        """All actors of all scenes as one batch: [n, steps, 8] to [n, width], zero for an actor never seen."""
        state, kind = tracks.where(valid[..., None], 0).split([STATE, KINDS], -1)
        seen = valid.any(1, keepdim=True)
        x = self.embed_state(state / self.state_scale)
        x = self.over_steps(x, x, valid).masked_fill((~valid & seen)[..., None], -torch.inf).amax(1)
        return self.summarise(torch.cat([x, self.embed_kind(kind.amax(1))], -1)) * seen

    def forward(self, tracks: Tensor, valid: Tensor) -> Tensor:
        x = self._encode_tracks(tracks.flatten(0, 1), valid.flatten(0, 1)).unflatten(0, tracks.shape[:2])
        segments = torch.cat([self.segments[index].expand(count, -1) for index, count in enumerate(SEGMENTS)])
        query = x + segments
        near, approaching = (query + self.over_actors(query, x, valid.any(2))).split(SEGMENTS, 1)
        return torch.cat([self.norm_near(near), self.norm_approaching(approaching)], 1)

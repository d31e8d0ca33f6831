"""A spatial memory on a 2D grid, in which each slot corresponds to an image region."""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from core.retrieval import grid_slots
from plugins.video_memory.rays import compute_ray_rotations

ATTENTION_WIDTH = 32


class SpatialMemory(nn.Module):
    """Averages each context frame's tokens into a grid of slots, which the target tokens read by attention."""

    def __init__(self, width: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = grid
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.query, self.key, self.value = (nn.Linear(width, ATTENTION_WIDTH) for _ in range(3))
        # Zero initialization leaves the output of a trained model unchanged when the memory is added.
        self.output = nn.Linear(ATTENTION_WIDTH, width, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(
        self,
        target: Float[Tensor, "batch token width"],
        target_rays: Float[Tensor, "batch token 6"],
        context: Float[Tensor, "batch frame row column width"],
        context_rays: Float[Tensor, "batch frame row column 6"],
        token_mask: Bool[Tensor, "batch frame row column"],
    ) -> tuple[Float[Tensor, "batch token width"], Float[Tensor, "batch token slot"]]:
        """Return the readout and the attention weights. Empty slots get no attention unless all are empty."""
        _, frame_count, rows, columns = token_mask.shape
        slots = grid_slots(frame_count, rows, columns, grid=self.grid).flatten().to(token_mask.device)
        membership = slots == torch.arange(frame_count * math.prod(self.grid), device=token_mask.device)[:, None]
        membership = (membership & token_mask.flatten(1)[:, None]).float()
        token_counts = membership.sum(-1, keepdim=True)
        slot_features, rays = (
            membership / token_counts.clamp_min(1) @ part.flatten(1, 3) for part in (context, context_rays)
        )
        slot_features = self.norm(slot_features)
        logits = (
            _apply_rotary_embedding(self.query(self.norm(target)), target_rays)
            @ _apply_rotary_embedding(self.key(slot_features), rays).mT
        )
        weights = (logits.float() / math.sqrt(ATTENTION_WIDTH)).masked_fill(token_counts.mT == 0, -1e4).softmax(-1)
        return self.output(weights @ self.value(slot_features)), weights


def _apply_rotary_embedding(
    features: Float[Tensor, "batch token width"], rays: Float[Tensor, "batch token 6"]
) -> Tensor:
    cosine, sine = (part[:, :, 0] for part in compute_ray_rotations(rays.float(), 1, ATTENTION_WIDTH))
    even, odd = features.unflatten(-1, (-1, 2)).unbind(-1)
    return features * cosine + torch.stack([-odd, even], -1).flatten(-2) * sine

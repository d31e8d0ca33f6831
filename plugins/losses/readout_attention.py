"""Method F: supervises attention over a spatial memory with geometric correspondences."""

import attrs
import torch
from jaxtyping import Bool
from torch import Tensor

from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.plugin import hookimpl
from core.records import AttentionRecord, Record
from core.retrieval import ReprojectionConfig, build_correspondences, compute_bilinear_taps, grid_slots


@attrs.frozen(kw_only=True)
class AttentionConfig(LossConfig):
    """`reprojection` configures the correspondences."""

    reprojection: ReprojectionConfig = ReprojectionConfig()


class ReadoutAttention(Loss):
    """Negative log of a token's attention on the memory slots that correspond to it."""

    name = "readout_attention"
    Config = AttentionConfig
    needs = frozenset({"context", "attention"})

    def forward(self, record: Record) -> LossOutput:
        """Exclude tokens with no corresponding slot, and frames that are not warpable."""
        attention: AttentionRecord = record.require("attention")
        slot_mask = self._find_corresponding_slots(record, attention)
        attention_mass = (attention.weights.float().flatten(2, 3) * slot_mask).sum(-1)
        supervised = slot_mask.any(-1)
        metrics = {
            "attention_on_target": masked_mean(attention_mass.detach(), supervised),
            "supervised_tokens": supervised.float().mean(),
        }
        return LossOutput({self.name: masked_mean(-(attention_mass + 1e-8).log(), supervised)}, metrics=metrics)

    @torch.no_grad()
    def _find_corresponding_slots(
        self, record: Record, attention: AttentionRecord
    ) -> Bool[Tensor, "batch view token slot"]:
        geometry, _ = build_correspondences(record, self.config.reprojection)
        batch, views, rows, columns, slot_count = attention.weights.shape
        token_index = grid_slots(1, *record.mask.shape[-2:], grid=(rows, columns)).flatten().to(record.mask.device)
        pixel_mask = record.mask.flatten(2) & geometry.is_warpable[..., None]
        hit_counts = attention.weights.new_zeros(batch, views, rows * columns * slot_count, dtype=torch.float32)
        for source, pixel_slots in enumerate(attention.slots.flatten(2).long().unbind(1)):
            taps = compute_bilinear_taps(geometry, source)
            nearest_tap = taps.index.gather(2, taps.weight.argmax(2, keepdim=True))[:, :, 0]
            slot = pixel_slots.gather(1, nearest_tap.flatten(1)).view_as(nearest_tap)
            has_slot = pixel_mask & taps.visible & (slot >= 0) & (slot < slot_count)
            hit_counts.scatter_add_(2, token_index * slot_count + slot * has_slot, has_slot.float())
        return hit_counts.unflatten(2, (-1, slot_count)) > 0


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [ReadoutAttention]

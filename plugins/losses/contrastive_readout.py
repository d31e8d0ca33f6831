"""Method C: a target frame's features must identify the context frames that are co-visible with it."""

import attrs
from attrs.validators import ge, gt, le
from torch import nn

from core.errors import UserError
from core.extension import Loss, LossConfig, LossOutput, masked_mean
from core.plugin import hookimpl
from core.records import FeatureRecord, Record
from core.retrieval import (
    ReprojectionConfig,
    frustum_overlap,
    get_record_cameras,
    get_typical_depth,
    get_valid_context_mask,
)


@attrs.frozen(kw_only=True)
class ContrastiveConfig(LossConfig):
    """Frames whose overlap lies between the two thresholds are neither positives nor negatives."""

    features: int = attrs.field(default=64, validator=ge(1))
    projected: int = attrs.field(default=32, validator=ge(1))
    temperature: float = attrs.field(default=0.1, validator=gt(0))
    positive_overlap: float = attrs.field(default=0.4, validator=[gt(0), le(1)])
    negative_overlap: float = attrs.field(default=0.1, validator=[ge(0), le(1)])
    reprojection: ReprojectionConfig = ReprojectionConfig()


class ContrastiveReadout(Loss):
    """InfoNCE between target and context frames, with positives from co-visibility."""

    name = "contrastive_readout"
    Config = ContrastiveConfig
    needs = frozenset({"context", "features"})
    trains = frozenset({"model", "head"})

    def __init__(self, config: ContrastiveConfig | None = None) -> None:
        super().__init__(config)
        self.projection = nn.Linear(self.config.features, self.config.projected, bias=False)

    def forward(self, record: Record) -> LossOutput:
        """Contrast each positive with the negatives of its sample. Skip frames with no positive or no negative."""
        features: FeatureRecord = record.require("features")
        if (feature_count := features.target.shape[-1]) != self.config.features:
            raise UserError(
                f"The loss was built with features={self.config.features}, but the record has {feature_count}."
            )
        queries, keys = (
            nn.functional.normalize(part.float() @ self.projection.weight.float().T, dim=-1, eps=1e-6)
            for part in (features.target, features.context)
        )
        logits = queries @ keys.mT / self.config.temperature

        cameras, context_cameras = get_record_cameras(record)
        overlap = frustum_overlap(cameras, context_cameras, get_typical_depth(record, self.config.reprojection))
        valid_mask = get_valid_context_mask(record).flatten(2).any(2)
        # Padding repeats a frame with its pose. Only the first valid copy is used.
        poses = context_cameras.camera_to_world.flatten(2)
        duplicate_mask = ((poses[:, :, None] == poses[:, None]).all(-1) & valid_mask[:, None]).tril(-1).any(-1)
        unique_mask = (valid_mask & ~duplicate_mask)[:, None]
        positive = unique_mask & (overlap >= self.config.positive_overlap)
        negative = unique_mask & ~positive & (overlap <= self.config.negative_overlap)

        negative_logsumexp = logits.masked_fill(~negative, -1e4).logsumexp(-1, keepdim=True)
        frame_loss = (nn.functional.softplus(negative_logsumexp - logits) * positive).sum(-1) / positive.sum(
            -1
        ).clamp_min(1)
        loss_mask = positive.any(-1) & negative.any(-1) & record.mask.flatten(2).any(2)
        return LossOutput(
            {self.name: masked_mean(frame_loss, loss_mask)}, metrics={"skipped_frames": (~loss_mask).float().mean()}
        )


@hookimpl
def scene_state_losses() -> list[type[Loss]]:
    """Register the loss."""
    return [ContrastiveReadout]

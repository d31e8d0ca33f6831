"""The parameters of the multi-view stereo network."""

import torch
from torch import nn

from plugins.evidence_fine.config import EvidenceFineConfig
from plugins.evidence_fine.consistency_features import HYPOTHESIS_COUNT, count_consistency_features
from plugins.evidence_fine.depth_axis import BOUNDED_AXIS, UNBOUNDED_AXIS, DepthAxis
from plugins.evidence_fine.feature_matching import FEATURE_CHANNELS
from plugins.evidence_fine.networks import ConvexUpsampler, CostAggregation, DepthRefinement, FeatureExtractor
from plugins.evidence_fine.plane_sweep import VOLUME_FEATURE_COUNT
from plugins.evidence_fine.pyramid import WorkingSizes


class StereoNetwork(nn.Module):
    """A base class that holds the learned stages. Their attribute names are the names of stored weights."""

    config: EvidenceFineConfig

    def build_stereo_modules(self) -> None:
        """Create the modules that `config` selects."""
        config, learned = self.config, self.config.learned_matching
        half_widths, full_widths, proposal_count = config.half_widths, config.full_widths, int(learned)
        # Learned matching adds two costs for each hypothesis, the features, the probability of their mode and four
        # subpixel contrasts.
        input_count = count_consistency_features(proposal_count)
        input_count += learned * (2 * (HYPOTHESIS_COUNT + proposal_count) + FEATURE_CHANNELS + 5)
        self.aggregation = CostAggregation(
            VOLUME_FEATURE_COUNT + 2 * learned, *config.volume_widths, has_head_bias=not config.start_from_evidence
        )
        self.half_refinements = nn.ModuleList(
            DepthRefinement(input_count, half_widths[0] * (index > 0), half_widths, proposal_count)
            for index in range(config.rounds)
        )
        self.full_refinement = DepthRefinement(input_count, half_widths[0], full_widths, proposal_count)
        self.half_upsampler = ConvexUpsampler(half_widths[0]) if config.cascade else None
        self.full_upsampler = ConvexUpsampler(full_widths[0]) if config.cascade else None
        self.coarse_features = FeatureExtractor(config.coarse_feature_widths) if learned else None
        self.fine_features = FeatureExtractor(config.fine_feature_widths) if learned else None
        if learned:
            # The weights of the mean and of the best source's learned cost in the logits at half size.
            self.feature_cost_weights = nn.Parameter(torch.tensor([1.0, 0.5]))

    @property
    def axis(self) -> DepthAxis:
        """The coordinate in which depth is predicted."""
        return UNBOUNDED_AXIS if self.config.cascade else BOUNDED_AXIS

    def compute_working_sizes(self, height: int, width: int) -> WorkingSizes:
        """Return the sizes of the stages for images of `height` by `width` pixels."""
        compute_sizes = WorkingSizes.for_cascade if self.config.cascade else WorkingSizes.for_single_scale
        return compute_sizes(height, width, self.config.image_pixels)

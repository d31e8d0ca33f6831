"""The networks and the training step of the video model."""

from collections.abc import Collection

import attrs
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from core.errors import UserError
from core.extension import Model
from core.networks import PixelHead
from core.records import AttentionRecord, Cameras, FeatureRecord, GeometryRecord, Record, VideoWindow, Views, Window
from core.retrieval import flow_record, grid_slots, pool_depth, pool_mask, split_into_blocks, validate_depth_units
from plugins.video_memory.codecs import Codec, CosineCodec, Latents, WanCodec
from plugins.video_memory.config import VideoConfig
from plugins.video_memory.denoiser import PATCH, Conditioning, Denoiser, DenoiserOutput
from plugins.video_memory.schedule import TRAINING_SIGMA_COUNT, compute_sigmas, compute_training_weights

ERROR_HEAD_WIDTH = 64
# Depth units are checked on this many steps: one batch may be inconclusive, and each check waits for the device.
DEPTH_CHECK_COUNT = 16


class FlowModel(Model):
    """A codec, a denoiser and an error head. Sampling and evaluation depend on this class alone."""

    Config = VideoConfig
    applies_context_mask = True

    def __init__(self, config: VideoConfig | None = None) -> None:
        super().__init__(config)
        config = self.config
        self.codec: Codec = (
            WanCodec(config.vae, pack_frames=config.pack_frames) if config.vae else CosineCodec(config.downscale)
        )
        self.denoiser = Denoiser(config, self.codec.channels)
        self.error_head = PixelHead(2 * self.denoiser.width, 4, ERROR_HEAD_WIDTH)
        self.supplies = frozenset({"context", "flow", "features", "model_log_error"})
        if config.memory_grid:
            self.supplies |= {"attention"}
        self._remaining_depth_checks = DEPTH_CHECK_COUNT if config.revision > 1 else 0

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device

    def clipping_groups(self) -> list[list[nn.Parameter]]:
        """Clip the error head separately, so that its gradient does not rescale the denoiser's."""
        return [list(self.denoiser.parameters()), list(self.error_head.parameters())]

    def forward(self, window: Window, needs: Collection[str] = ()) -> Record:
        """Denoise the targets at a random sigma for each sample. The random draws do not depend on `needs`."""
        batch, sigmas = len(window.metric), compute_sigmas(TRAINING_SIGMA_COUNT, self.config.shift)
        sigma_index, has_context = (
            torch.randint(TRAINING_SIGMA_COUNT, (batch,)),
            torch.rand(batch) >= self.config.no_context_share,
        )
        sigma, weight, has_context = (
            values.to(self.device)
            for values in (sigmas[sigma_index], compute_training_weights(sigmas)[sigma_index], has_context)
        )
        record = self.denoise(window, sigma, needs, weight=weight, has_context=has_context)
        if self._remaining_depth_checks and record.geometry and record.geometry.depth is not None:
            self._remaining_depth_checks -= 1
            validate_depth_units(record)
        return record

    def denoise(
        self,
        window: Window,
        sigma: Float[Tensor, " batch"],
        needs: Collection[str] = (),
        *,
        weight: Float[Tensor, " batch"] | None = None,
        has_context: Bool[Tensor, " batch"] | None = None,
    ) -> Record:
        """Add noise of level `sigma` to the targets of `window`, and predict them.

        `weight` is the schedule's training weight. The context is masked in samples where `has_context` is false.
        """
        video_window = (
            window if isinstance(window, VideoWindow) else VideoWindow(**attrs.asdict(window, recurse=False))
        )
        clean, conditioning = self._encode_window(video_window)
        if has_context is not None:
            conditioning = attrs.evolve(
                conditioning, context_mask=conditioning.context_mask & has_context[:, None, None, None]
            )
        noise = torch.randn(clean.shape).to(clean.device)
        noisy = torch.lerp(clean, noise, sigma[:, None, None, None, None])
        output: DenoiserOutput = self.denoiser(noisy, sigma, conditioning)
        pose_frame_indices = list(self.codec.layout.pose_frames(window.target.views.cameras.count))
        record = flow_record(
            output.velocity,
            clean=clean,
            noise=noise,
            sigma=sigma,
            weight=weight,
            mask=~self._pool_mask(~window.target.valid_mask[:, pose_frame_indices]),
            context=conditioning.context,
            context_mask=conditioning.context_mask,
            cameras=conditioning.cameras,
            context_cameras=conditioning.context_cameras,
            geometry=self._build_geometry_record(video_window, pose_frame_indices) if "context" in needs else None,
            check_depth_units=False,
        )
        parts: dict[str, object] = {}
        if self.config.revision == 1:
            parts["flow"] = attrs.evolve(record.require("flow"), weights_main_term_only=True)
        if "features" in needs:
            parts["features"] = FeatureRecord(output.features.mean((2, 3)), output.context_features.mean((2, 3)))
        if "attention" in needs and output.attention is not None:
            parts["attention"] = self._build_attention_record(output, conditioning)
        if "model_log_error" in needs:
            parts["model_log_error"] = self._predict_log_error(output, record.prediction.detach(), sigma)
        return attrs.evolve(record, **parts)  # type: ignore[arg-type]

    def build_conditioning(self, context: Views, cameras: Cameras, latents: Latents | None = None) -> Conditioning:
        """Return the conditioning of a chunk with the video `cameras`. `latents` replace encoding `context`."""
        sizes = [(views.height, views.width) for views in (context.cameras, cameras)]
        if sizes[0] != sizes[1]:
            raise UserError(
                f"The video model needs context and targets of one size, but they are {sizes[0]} and {sizes[1]}. "
                "Set data.train_target_size=null."
            )
        latents = self.codec.encode(context.images, chunk=False) if latents is None else latents
        full_mask = torch.ones_like(latents[:, 0], dtype=torch.bool)
        latent_cameras = cameras.select(self.codec.layout.pose_frames(cameras.count))
        return Conditioning(latents, full_mask, context.cameras, latent_cameras)

    def _encode_window(self, window: VideoWindow) -> tuple[Latents, Conditioning]:
        target, clean = window.target.views, window.latents
        if clean is None:
            clean = self.codec.encode(target.images, chunk=True)
        else:
            expected_shape = (self.codec.channels, *self.codec.latent_size(*target.images.shape[-2:]))
            if (actual_shape := (clean.shape[1], *clean.shape[3:])) != expected_shape or self.config.pack_frames:
                raise UserError(
                    f"Cached latents are single frames of shape {actual_shape}, but the codec gives "
                    f"{expected_shape}. Name their VAE in options.vae, set data.image_size to their frames' size, "
                    "and set options.pack_frames=false."
                )
        # Cached latents are invalid once a transform has modified the images.
        cached_latents = window.context_latents if window.context_mask is None else None
        context = window.context
        if self.config.revision == 1 and window.context_mask is not None:
            context = Views(context.images * window.context_mask[:, :, None], context.cameras)
        conditioning = self.build_conditioning(context, target.cameras, cached_latents)
        if window.context_mask is not None:
            conditioning = attrs.evolve(conditioning, context_mask=~self._pool_mask(~window.context_mask))
        return clean, conditioning

    def _resize_to_latent_blocks(self, values: Float[Tensor, "batch view height width"]) -> Tensor:
        """Resize `values` so that each latent pixel corresponds to a whole block of pixels."""
        size = [side * self.codec.layout.spatial for side in self.codec.latent_size(*values.shape[-2:])]
        return nn.functional.interpolate(values, size, mode="nearest-exact")

    def _pool_mask(self, mask: Bool[Tensor, "batch view height width"]) -> Bool[Tensor, "batch view rows columns"]:
        return pool_mask(self._resize_to_latent_blocks(mask.float()) > 0, self.codec.layout.spatial)

    def _build_geometry_record(self, window: VideoWindow, pose_frame_indices: list[int]) -> GeometryRecord:
        def pool_depth_map(values: Tensor | None, frames: list[int] | slice = slice(None)) -> Tensor | None:
            return (
                None
                if values is None
                else pool_depth(self._resize_to_latent_blocks(values[:, frames]), self.codec.layout.spatial)
            )

        def pool_dynamic_mask(mask: Tensor | None, frames: list[int] | slice = slice(None)) -> Tensor | None:
            return None if mask is None else self._pool_mask(mask[:, frames])

        return GeometryRecord(
            typical_depth=torch.full(window.metric.shape, self.config.typical_depth, device=self.device),
            depth=pool_depth_map(window.target.depth, pose_frame_indices),
            context_depth=pool_depth_map(window.context_depth),
            dynamic=pool_dynamic_mask(window.dynamic, pose_frame_indices),
            context_dynamic=pool_dynamic_mask(window.context_dynamic),
        )

    def _build_attention_record(self, output: DenoiserOutput, conditioning: Conditioning) -> AttentionRecord:
        assert output.attention is not None
        slots = grid_slots(*output.context_features.shape[1:4], grid=self.config.memory_grid).to(self.device)
        return AttentionRecord(
            output.attention.unflatten(1, output.last_features.shape[1:4]),
            _upsample_to_latents(slots).where(conditioning.context_mask, -1),
        )

    def _predict_log_error(
        self,
        output: DenoiserOutput,
        prediction: Float[Tensor, "batch frame channel rows columns"],
        sigma: Float[Tensor, " batch"],
    ) -> Float[Tensor, "batch frame rows columns"]:
        """Predict each token's log error from its detached hidden states and the local and mean image gradient."""
        hidden = [
            nn.functional.layer_norm(part, part.shape[-1:]) for part in (output.features, output.last_features)
        ]
        gradient_y, gradient_x = (
            prediction.diff(dim=axis, prepend=prediction.narrow(axis, 0, 1)) for axis in (-2, -1)
        )
        edges = split_into_blocks((gradient_y.square() + gradient_x.square()).mean(2), PATCH).mean((-3, -1))
        edges, sigma = (edges + 1e-3).log(), sigma[:, None, None, None]
        extras = (edges, edges.mean((2, 3), keepdim=True), sigma, sigma.clamp_min(1e-3).log())
        return _upsample_to_latents(self.error_head(torch.cat(hidden, -1).movedim(-1, 2), *extras))


def _upsample_to_latents(tokens: Tensor) -> Tensor:
    return tokens.repeat_interleave(PATCH, -2).repeat_interleave(PATCH, -1)

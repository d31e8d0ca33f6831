"""diffusers' Wan transformer, conditioned on clean context latents and cameras through forward hooks."""

import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple

import attrs
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from core.errors import UserError
from core.records import Cameras
from core.retrieval import LatentLayout, split_into_blocks
from plugins.video_memory.config import VideoConfig
from plugins.video_memory.memory import SpatialMemory
from plugins.video_memory.rays import RAY_CHANNELS, compute_ray_rotations, compute_token_rays
from plugins.video_memory.wan import import_wan_class, load_pretrained

PATCH = LatentLayout().patch
TIMESTEPS = 1000


@attrs.frozen(eq=False)
class Conditioning:
    """The inputs of a chunk's generation: clean context latents, and one camera for each latent frame."""

    context: Float[Tensor, "batch channel context_frame rows columns"]
    context_mask: Bool[Tensor, "batch context_frame rows columns"]
    context_cameras: Cameras
    cameras: Cameras


class DenoiserOutput(NamedTuple):
    """The velocity of the targets, and the intermediate tensors that losses may read."""

    velocity: Float[Tensor, "batch channel frame rows columns"]
    # The hidden states after the feature block, and the targets' after the last block.
    features: Float[Tensor, "batch frame row column width"]
    context_features: Float[Tensor, "batch context_frame row column width"]
    last_features: Float[Tensor, "batch frame row column width"]
    attention: Float[Tensor, "batch token slot"] | None


class _NoTextAttention(nn.Module):
    """Replaces the text cross-attention of a transformer that is trained without prompts."""

    def forward(self, hidden: Tensor, *_: Any) -> Tensor:
        return hidden.new_zeros(())


def _build_transformer(config: VideoConfig, channels: int) -> Any:
    transformer = import_wan_class("WanTransformer3DModel")(
        num_attention_heads=config.heads,
        attention_head_dim=config.head_width,
        in_channels=channels,
        out_channels=channels,
        text_dim=1,
        freq_dim=32,
        ffn_dim=3 * config.heads * config.head_width,
        num_layers=config.layers,
        cross_attn_norm=False,
    )
    transformer.condition_embedder.text_embedder = nn.Identity()
    for block in transformer.blocks:
        block.attn2 = _NoTextAttention()
        # With equal biases, queries initially attend to keys at their own rotary position.
        for projection, norm in ((block.attn1.to_q, block.attn1.norm_q), (block.attn1.to_k, block.attn1.norm_k)):
            nn.init.constant_(projection.bias, 1.0)
            nn.init.constant_(norm.weight, 2.0)
    return transformer


class Denoiser(nn.Module):
    """Predicts the velocity of noisy target latents. The layers added to Wan are zero-initialized."""

    def __init__(self, config: VideoConfig, channels: int) -> None:
        super().__init__()
        self.config = config
        self.transformer = (
            load_pretrained("WanTransformer3DModel", config.transformer, "transformer").train()
            if config.transformer
            else _build_transformer(config, channels)
        )
        wan_config = self.transformer.config
        if (wan_config.in_channels, wan_config.out_channels, tuple(wan_config.patch_size)) != (
            channels,
            channels,
            (1, PATCH, PATCH),
        ):
            raise UserError(
                f"The transformer takes {wan_config.in_channels} channels in patches of "
                f"{tuple(wan_config.patch_size)}, but the codec gives {channels} for (1, {PATCH}, {PATCH}). "
                "Use a text-to-video model, and set options.vae."
            )
        if config.feature_block >= wan_config.num_layers:
            raise UserError(
                f"options.feature_block must be below {wan_config.num_layers}, got {config.feature_block}."
            )
        self.width = wan_config.num_attention_heads * wan_config.attention_head_dim
        # The inputs are a token's ray, a context flag, and the fraction of the token that is dropped.
        self.ray_embedding = nn.Linear(RAY_CHANNELS + 2, self.width, bias=False)
        nn.init.zeros_(self.ray_embedding.weight)
        self.memory = SpatialMemory(self.width, config.memory_grid) if config.memory_grid else None
        if config.gradient_checkpointing:
            self.transformer.enable_gradient_checkpointing()
        self.register_load_state_dict_pre_hook(_add_missing_memory_weights)

    def forward(
        self,
        noisy: Float[Tensor, "batch channel frame rows columns"],
        sigma: Float[Tensor, " batch"],
        conditioning: Conditioning,
    ) -> DenoiserOutput:
        """Run the transformer over targets and context together. The context shares the targets' timestep."""
        wan_config, size = self.transformer.config, (noisy.shape[-2] // PATCH, noisy.shape[-1] // PATCH)
        reference = conditioning.cameras.select([conditioning.cameras.count // 2])
        rays, context_rays = (
            compute_token_rays(cameras, reference, size, self.config.typical_depth)
            for cameras in (conditioning.cameras, conditioning.context_cameras)
        )
        dropped_fraction = 1 - split_into_blocks(conditioning.context_mask.float(), PATCH).mean((-3, -1))
        context_flags = torch.stack([torch.ones_like(dropped_fraction), dropped_fraction], -1)
        token_inputs = self._concatenate_by_layout(
            nn.functional.pad(rays, (0, 2)), torch.cat([context_rays, context_flags], -1), 1
        )
        captured: dict[str, Tensor] = {}

        def add_conditioning(_: nn.Module, __: Any, patches: Tensor) -> Tensor:
            tokens = patches.movedim(1, -1).float() + self.ray_embedding(token_inputs)
            if self.memory is not None:
                target, context = self._split_by_layout(tokens, noisy.shape[2], 1)
                readout, captured["attention"] = self.memory(
                    target.flatten(1, 3), rays.flatten(1, 3), context, context_rays, dropped_fraction < 1
                )
                tokens = self._concatenate_by_layout(target + readout.view_as(target), context, 1)
            return tokens.movedim(-1, 1)

        def replace_rotary_embedding(*_: Any) -> tuple[Tensor, Tensor]:
            return compute_ray_rotations(
                token_inputs[..., :RAY_CHANNELS].flatten(1, 3),
                wan_config.num_attention_heads,
                wan_config.attention_head_dim,
            )

        with ExitStack() as hooks, warnings.catch_warnings():
            # Under autocast, torch warns that Wan's RMSNorm keeps float32 weights.
            warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")
            hooks.enter_context(self.transformer.patch_embedding.register_forward_hook(add_conditioning))
            if self.config.positions == "rays":
                hooks.enter_context(self.transformer.rope.register_forward_hook(replace_rotary_embedding))
            for name, index in (("features", self.config.feature_block), ("last", -1)):
                hooks.enter_context(
                    self.transformer.blocks[index].register_forward_hook(
                        lambda _, __, hidden, name=name: captured.update({name: hidden})
                    )
                )
            latents = self._concatenate_by_layout(
                noisy, conditioning.context * conditioning.context_mask[:, None], 2
            )
            empty_prompt = noisy.new_zeros(len(noisy), 1, wan_config.text_dim)
            output = self.transformer(latents, TIMESTEPS * sigma, empty_prompt).sample

        features, last_features = (
            self._split_by_layout(captured[name].float().unflatten(1, token_inputs.shape[1:4]), noisy.shape[2], 1)
            for name in ("features", "last")
        )
        return DenoiserOutput(
            self._split_by_layout(output, noisy.shape[2], 2)[0].float(),
            *features,
            last_features[0],
            captured.get("attention"),
        )

    def _concatenate_by_layout(self, target: Tensor, context: Tensor, axis: int) -> Tensor:
        return torch.cat([target, context] if self.config.layout == "suffix" else [context, target], axis)

    def _split_by_layout(self, tokens: Tensor, target_count: int, axis: int) -> tuple[Tensor, Tensor]:
        """Invert `_concatenate_by_layout`."""
        if self.config.layout == "suffix":
            target, context = tokens.tensor_split([target_count], axis)
        else:
            context, target = tokens.tensor_split([-target_count], axis)
        return target, context


def _add_missing_memory_weights(denoiser: Denoiser, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Keep the initial memory weights when loading `weights` from a run without a spatial memory."""
    if denoiser.memory is not None and not any(name.startswith(f"{prefix}memory.") for name in weights):
        weights.update(denoiser.memory.state_dict(prefix=f"{prefix}memory."))

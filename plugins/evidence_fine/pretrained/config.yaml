preset: pretrained
state_architecture: evidence_fine
model: null
options:
  image_pixels: 8192
  planes: 48
  surfels: 262144
  volume_widths: [8, 24]
  half_widths: [32, 48, 64, 96]
  full_widths: [16, 32]
  backdrop_widths: [32, 48, 64]
  rounds: 1
  gate_floor: 0.25
  residual_bound: 4.0
  start_from_evidence: true
  cross_check: true
  max_confident_move: 0.09
  cascade: true
  learned_matching: false
  coarse_feature_widths: [32, 48, 64]
  fine_feature_widths: [16, 24]
  source_dropout: 0.15
losses:
  color: {weight: 0.05, logarithmic: true}
  depth: {weight: 0.3}
  normal: false
  opacity: false
  context_depth: false
  retrieval_uncertainty: {weight: 0.01, channels: 3, hidden: 32, source: model, 
      error: depth, limit: 15.0}
  residual_penalty: {weight: 0.01}
  stage_depth: {weight: 1.0, gradient: 4.0, cross_entropy: 0.1, uncertainty: 
      0.05, sky: 0.4}
sampler: {}
transforms: {context_dropout: false}
data:
  name: scenes
  path: null
  metric: false
  pose_convention: null
  context_views: 4
  target_views: 1
  image_size: [160, 208]
  train_target_size: null
  lpips: false
  context_depth: true
  lifelike: true
  options:
    seed: 0
    train_scenes: 1000000
    held_out_scenes: 128
    kind_weights: {tabletop: 0.15, garden: 0.16, facade: 0.11, street: 0.07, 
        foliage: 0.08, room: 0.3, studio: 0.06, heap: 0.07}
    baseline_degrees: [1.0, 30.0]
    pose_noise_pixels: 1.5
volume:
  shape: [32, 24, 32]
  voxel_size: 0.25
  placement: sweep_box
optimizer: {algorithm: muon, learning_rate: 0.0015, weight_decay: 0.01, warmup: 
    0.008, decay: 0.6, clip_norm: 1.0}
start_from: outputs/pretrained_base
checkpoint_rule: last
steps: 1750
batch_size: 1
accumulation: 1
seed: 0
device: auto
workers: null
precision: auto
wandb_project: null
log_every: 50
checkpoint_every: 500
validate_every: 1000
monitor_windows: 16
validation_windows: 64

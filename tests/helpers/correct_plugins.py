"""Minimal plugins that pass their contracts."""

import torch
from torch import nn

import core
from core import DenseState, LossOutput, masked_mean


class CorrectArchitecture(core.Architecture):
    name = "correct"

    def __init__(self, config=None):
        super().__init__(config)
        self.layer = nn.Linear(3, 4)

    def pool_context(self, context):
        return context.images.mean((1, 3, 4))

    def activate_color(self, values):
        return values.sigmoid()

    def forward(self, context, volume):
        values = self.layer(self.pool_context(context)).float()[..., None, None, None].expand(-1, -1, *volume.shape)
        return DenseState(volume, values[:, 0], self.activate_color(values[:, 1:]))


class CorrectLoss(core.Loss):
    name = "correct"

    def compute_error(self, record):
        return (record.prediction - record.target).square().mean(2)

    def forward(self, record):
        return LossOutput({"error": masked_mean(self.compute_error(record), record.mask)})


class CorrectHead(CorrectLoss):
    """Predicts its own log error with a zero-initialized head."""

    trains, provides = frozenset({"head"}), frozenset({"log_error"})

    def __init__(self, config=None):
        super().__init__(config)
        self.head = nn.Linear(3, 1)
        nn.init.zeros_(self.head.weight)

    def get_features(self, record):
        return record.prediction.detach()

    def forward(self, record):
        log_error = self.head(self.get_features(record).float().movedim(2, -1))[..., 0]
        term = masked_mean((-log_error).exp() * self.compute_error(record).detach() + log_error, record.mask)
        return LossOutput({"likelihood": term}, shared={"log_error": log_error})


class CorrectModel(core.Model):
    name = "correct_model"

    def __init__(self, config=None):
        super().__init__(config)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, window, needs=()):
        target, context = window.target.views, window.context
        prediction = (self.gain * context.images.mean((1, 3, 4), keepdim=True)).expand_as(target.images)
        mask = torch.ones_like(prediction[:, :, 0], dtype=torch.bool)
        return core.Record(prediction, target.images, mask, target.cameras, context.images, context.cameras)

    def evaluate(self, dataset, split, indices, advance):
        return core.Evaluation({"model": {"gain": self.gain.item()}})

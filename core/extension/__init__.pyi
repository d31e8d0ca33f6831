from .architecture import Architecture as Architecture
from .context import ContextSampler as ContextSampler, ContextTransform as ContextTransform
from .dataset import (
    ALL as ALL,
    TEST as TEST,
    TRAIN as TRAIN,
    VALIDATION as VALIDATION,
    Dataset as Dataset,
    ReaderLookup as ReaderLookup,
    SplitFrames as SplitFrames,
    select_evenly_spaced as select_evenly_spaced,
)
from .loss import Loss as Loss, LossConfig as LossConfig, LossOutput as LossOutput, masked_mean as masked_mean
from .model import Evaluation as Evaluation, Metrics as Metrics, Model as Model
from .reader import CaptureReader as CaptureReader
from .video import Clip as Clip, VideoDataset as VideoDataset

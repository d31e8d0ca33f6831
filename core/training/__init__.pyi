from .loop import load_earlier_weights as load_earlier_weights, resume as resume, train as train
from .objective import RECORD_PARTS as RECORD_PARTS, Objective as Objective, merge_loss_output as merge_loss_output
from .trainer import Trainer as Trainer

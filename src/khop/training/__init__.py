"""The training loop, with its device, process group and checkpoints. It is task-independent."""

from khop.training.trainer import Objective, Trainer

__all__ = ["Objective", "Trainer"]

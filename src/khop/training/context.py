"""The resources of one call to an estimator, which are passed down as one argument."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from khop.errors import OptionError
from khop.graph.devices import CPU
from khop.training.checkpoints import CheckpointManager
from khop.training.distributed import ProcessGroup
from khop.training.progress import create_logger
from khop.utils.resources import apply_cpu_quota


@dataclass(frozen=True)
class Context:
    device: torch.device = CPU
    num_threads: int | None = None
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    logger: logging.Logger = field(default_factory=create_logger)
    checkpoints: CheckpointManager = field(default_factory=CheckpointManager)
    report_lines: list[str] = field(default_factory=list)

    def log(self, *lines: str) -> None:
        for line in lines:
            self.logger.info("%s", line)

    def log_to_report(self, *lines: str) -> None:
        """Log `lines`, and include them in the run's report."""
        self.report_lines.extend(lines)
        self.log(*lines)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Set PyTorch's thread count and current CUDA device, and disable gradients."""
        previous_threads = torch.get_num_threads()
        torch.set_num_threads(self.num_threads or apply_cpu_quota(previous_threads))
        cuda_index = self.device.index if self.device.type == "cuda" else -1
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(cuda_index):
                yield
        except torch.OutOfMemoryError as error:
            raise OptionError(
                f"Out of memory on {self.device}. Lower --batch-size, --fanout or --hidden, or use "
                "--device cpu."
            ) from error
        except RuntimeError as error:
            if "can't allocate memory" not in str(error):  # PyTorch has no class for host memory.
                raise
            raise MemoryError(str(error)) from error
        finally:
            torch.set_num_threads(previous_threads)

"""Choosing a device and a precision, and the few things that differ between devices."""

import importlib
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aminoflow.choices import Device, Precision, require_choice
from aminoflow.errors import InputError, WorkError

# Dense bf16 rates from NVIDIA's data sheets. The first name that matches counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "A10G": 70,
    "A10": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
}


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    fp8: bool = False
    """Matrix products are in FP8, and what lies between them in `dtype`."""

    def __str__(self) -> str:
        return f"{self.device_name} in {self.precision}"

    @property
    def precision(self) -> Precision:
        return "fp8" if self.fp8 else "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return self.device.type

    @property
    def peak_flops(self) -> float | None:
        """What model FLOPs utilisation (MFU) is a share of, where it is known. In FP8 too."""
        name = self.device_name
        peaks = (tflops * 1e12 for card, tflops in PEAK_TFLOPS.items() if card in name)
        return next(peaks, None) if self.dtype == torch.bfloat16 else None

    @property
    def memory_bytes(self) -> int | None:
        if self.device.type != "cuda":
            return None
        total: int = torch.cuda.get_device_properties(self.device).total_memory
        return total

    @property
    def fuses_optimizers(self) -> bool:
        return self.device.type in ("cpu", "cuda")

    def autocast(self) -> AbstractContextManager[None]:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)


def place(device: Device = "auto", precision: Precision = "auto", local_rank: int = 0) -> Placement:
    require_choice("device", device, Device)
    require_choice("precision", precision, Precision)
    if device == "auto":
        mps = torch.backends.mps.is_available()
        device = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    chosen, fast_bf16 = torch.device(device), False
    if device == "cuda":
        chosen = _claim_gpu(local_rank)
        fast_bf16 = torch.cuda.get_device_capability(chosen) >= (8, 0)
        if precision == "bf16" and not fast_bf16:
            name = torch.cuda.get_device_name(chosen)
            raise InputError(f"{name} has no bf16 arithmetic", fix="Use --precision fp32.")
    elif device == "mps" and not torch.backends.mps.is_available():
        raise InputError(
            "this machine has no Apple GPU that torch can use", fix="Use --device cpu."
        )
    elif device == "hpu":
        import_gaudi_bridge("core")
        fast_bf16 = True
    bf16 = precision in ("bf16", "fp8") or (precision == "auto" and fast_bf16)
    placement = Placement(chosen, torch.bfloat16 if bf16 else torch.float32, precision == "fp8")
    if placement.fp8 and not _is_hopper(chosen):
        raise InputError(
            f"--precision fp8 needs an H100 or H200, and the device is {placement.device_name}",
            fix="Leave out --precision.",
        )
    return placement


def _is_hopper(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability(device)[0] == 9


def import_gaudi_bridge(module: str) -> None:
    """Importing the bridge is what registers the `hpu` device and the `hccl` backend."""
    try:
        importlib.import_module(f"habana_frameworks.torch.{module}")
    except ImportError as error:
        raise InputError(
            "--device hpu needs Intel's Gaudi bridge (habana_frameworks), which is not installed",
            fix="Run inside one of Intel's Gaudi PyTorch images.",
        ) from error


def _claim_gpu(local_rank: int) -> torch.device:
    count = torch.cuda.device_count()
    if not torch.cuda.is_available():
        raise InputError(
            "torch finds no CUDA GPU",
            fix="Check that nvidia-smi works and torch is a CUDA build, or use --device cpu.",
        )
    if local_rank >= count:
        raise InputError(
            f"process {local_rank + 1} on this machine has no GPU of its own; torch sees {count}",
            fix="Start one process for each GPU, and let every process see all of them.",
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has a type of its own for it.
    signs = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


@contextmanager
def naming_out_of_memory(placement: Placement) -> Iterator[None]:
    """For memory that no smaller batch can save, such as that of the weights."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise WorkError(
            f"{placement.device_name} ran out of memory",
            fix="Use a smaller model or a device with more free memory, or see this command's "
            "--help for flags that save memory.",
        ) from error


class Instant:
    """When the device reaches this point in its queue, which can be well after the host does."""

    def __init__(self, device: torch.device) -> None:
        self._host = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def seconds_since(self, earlier: "Instant") -> float:
        if self._event and earlier._event:
            self._event.synchronize()
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._host - earlier._host


class Readback:
    """A result on its way to the host. Waiting for it does not wait for work queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.detach().to("cpu", non_blocking=tensor.is_cuda)
        self._copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> NDArray[np.float32]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._host.numpy()

"""The load and the memory of a task's NVIDIA GPUs, where the node has ``nvidia-ml-py``."""

from __future__ import annotations

import contextlib
import importlib
import threading
import time
from typing import Any

_SECONDS_BETWEEN_SAMPLES = 1.0


class GpuMeter:
    """A thread takes samples, since the driver keeps no totals."""

    def __init__(self, nvml: Any, devices: list[Any]) -> None:
        self._nvml, self._devices = nvml, devices
        self.begin_task()
        threading.Thread(target=self._keep_sampling, name="picklesubmit-gpus", daemon=True).start()

    @classmethod
    def start(cls, visible_devices: str) -> GpuMeter | None:
        """``visible_devices`` is as in CUDA_VISIBLE_DEVICES. Returns None if they cannot be watched."""
        try:
            nvml: Any = importlib.import_module("pynvml")
            nvml.nvmlInit()
            devices = [
                nvml.nvmlDeviceGetHandleByIndex(int(name))
                if name.isdecimal()
                else nvml.nvmlDeviceGetHandleByUUID(name)
                for name in visible_devices.split(",")
            ]
        except Exception:  # The task must run whatever the driver says.
            return None
        return cls(nvml, devices)

    def begin_task(self) -> None:
        # For each sample: the mean load in per cent, and the bytes in use on the fullest GPU.
        self._samples: list[tuple[float, int]] = []

    def end_task(self) -> dict[str, object]:
        if not (samples := self._samples[:]):
            return {}
        loads, sizes = zip(*samples, strict=True)
        return {"gpu_load": round(sum(loads) / len(loads) / 100, 3), "gpu_memory": max(sizes)}

    def _keep_sampling(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_SAMPLES)
            with contextlib.suppress(Exception):  # A part of a GPU tells no load.
                loads = [self._nvml.nvmlDeviceGetUtilizationRates(device).gpu for device in self._devices]
                sizes = [self._nvml.nvmlDeviceGetMemoryInfo(device).used for device in self._devices]
                self._samples.append((sum(loads) / len(loads), max(sizes)))

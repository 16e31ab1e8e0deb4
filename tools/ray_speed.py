"""Compare the throughput of one and two Ray workers with one core each. Starting the workers is timed, but not Ray.

Usage: python -m tools.ray_speed model.onnx VIDEO    (it processes 16 copies of the video)
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from runtime.video.batch import process_all
from runtime.video.batches.cluster import private_ray

engine, video = map(Path, sys.argv[1:])
with tempfile.TemporaryDirectory() as work, private_ray() as ray:
    inputs = [shutil.copy(video, Path(work, f"{index}{video.suffix}")) for index in range(16)]
    for workers in (1, 2):
        with ray.init("local", num_cpus=workers, num_gpus=0, include_dashboard=False, logging_level="ERROR"):
            start = time.perf_counter()
            frames = sum(outcome.frames for outcome in process_all(inputs, f"{work}/{workers}", engine, ray="local"))
            print(f"{workers} workers: {frames / (time.perf_counter() - start):.2f} FPS", flush=True)

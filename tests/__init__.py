"""Sets up JAX for the tests, before any of them imports it."""

import os
import shutil

if shutil.which("nvidia-smi") is None:
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Else the CUDA plugin will not load.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compiling is most of the time.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share a GPU.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Each simulated warpgroup blocks one of XLA's threads, and too few of those would deadlock.
os.environ.setdefault("PJRT_NPROC", "32")
# Test processes fill every core, and threads that spin for each other then take many times longer.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["JTILE_TUNING_FILE"] = os.path.join(os.path.dirname(__file__), "absent.json")

"""The OpenVINO runtime: an exported IR, or a graph built straight from safetensors, with paged attention."""

import os

# Importing openvino reports usage unless this is set first.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# Each size of step gets kernels of its own, about 1 MiB in bfloat16, and they are quick to make again. OpenVINO and
# oneDNN both keep them, and oneDNN's limit can be set only here.
KERNELS_KEPT = 256
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(KERNELS_KEPT))

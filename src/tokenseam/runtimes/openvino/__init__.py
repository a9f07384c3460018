"""The default runtime: an OpenVINO graph built straight from safetensors, with paged attention."""

import os

# Importing openvino reports usage unless this is set first.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

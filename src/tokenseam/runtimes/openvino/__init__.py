"""The OpenVINO runtime: an exported IR, or a graph built straight from safetensors, with paged attention."""

from tokenseam.patching import patched_environment, restored_environment

# Importing openvino reports usage unless this is set. Nothing else that we call in it does.
with restored_environment(), patched_environment({"OPENVINO_TELEMETRY_OPTOUT": "1"}):
    import openvino  # noqa: F401

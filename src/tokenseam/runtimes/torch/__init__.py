"""The torch backend: any causal model that transformers loads, on the CPU or a GPU."""

import os

# Where the kernels package is installed, transformers otherwise downloads code from the Hub and runs it.
os.environ.setdefault("USE_HUB_KERNELS", "0")

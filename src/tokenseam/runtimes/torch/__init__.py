"""The torch backend: any causal model that transformers loads, on the CPU or a GPU."""

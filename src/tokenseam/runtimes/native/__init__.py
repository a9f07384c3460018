"""The default runtime: our own kernels, which give a row the same bits whatever else is in its step."""

"""The llamacpp backend: GGUF files, through the batch and sequence calls of llama-cpp-python."""

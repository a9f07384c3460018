"""Writes a GGUF file's chat format and stops as a Modelfile, since Ollama does not run its Jinja template."""

"""The remote engine: runs the same requests as the local one on vLLM or a compatible server, from prompts of ids."""

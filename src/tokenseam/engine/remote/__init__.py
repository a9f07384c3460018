"""The remote engine: the local engine's requests, run by vLLM or a compatible server from id prompts."""

"""What one request, and all of them together, may ask of the server. docs/server.md states each of these."""

MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 64
MAX_MESSAGES = 4096
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 10_000
MAX_TOP_LOGPROBS = 20
# Prompts times outputs or beams.
MAX_SEQUENCES = 1024
MAX_OPEN_SEQUENCES = 4096
# A cached prompt costs no time to run, so nothing else bounds how large a reply that repeats it can be.
MAX_ECHOED_VALUES = 2_000_000

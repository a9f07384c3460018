"""What one request, and all of them together, may ask of the server. docs/server.md states each of these."""

from tokenseam.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 64
MAX_MESSAGES = 4096
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 10_000
MAX_TOP_LOGPROBS = 20
# Prompts times outputs or beams.
MAX_SEQUENCES_PER_REQUEST = 1024
MAX_OPEN_SEQUENCES = 4096
MAX_STORED_RESPONSES = 1000
MAX_STORED_BYTES = 128 << 20
# Bounds a reply that repeats its prompt. A cached prompt costs no time to run, so nothing else would.
MAX_ECHOED_VALUES = 2_000_000
# Bounds the cost of lists of ids and formats, which are checked again for each prompt of a batch.
MAX_BATCH_OPTION_CHARACTERS = 8_000_000


def check_batch_options(prompts: int, characters: int) -> None:
    if prompts * characters > MAX_BATCH_OPTION_CHARACTERS:
        raise ApiError(
            f"{prompts:,} prompts times {characters:,} characters of allowed_token_ids, logit_bias and format are more "
            f"than {MAX_BATCH_OPTION_CHARACTERS:,}: send fewer prompts at once"
        )


def check_echo_size(prompt_tokens: int, copies: int, top: int | None) -> None:
    values = prompt_tokens * copies * (1 + (top or 0))
    if values > MAX_ECHOED_VALUES:
        raise ApiError(
            f"the reply would repeat {values:,} prompt tokens and alternatives, and may hold {MAX_ECHOED_VALUES:,}: "
            "split the request, or lower n or logprobs"
        )

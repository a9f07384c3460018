"""Runs a `tokenizers` pipeline that another program built, to see where its ids are not the model's."""

from collections.abc import Callable

from tokenizers import Tokenizer

from tokenseam.text.codec import Codec


def saved_encoder(saved: str, codec: Codec) -> Callable[[str], list[int]]:
    """As in lm-eval, the pipeline adds its special tokens unless the text begins with BOS."""
    tokenizer = Tokenizer.from_str(saved)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    bos = () if codec.bos_token_id is None else codec.files.spelling_of(codec.bos_token_id)

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=not text.startswith(bos))[0].ids
        return ids

    return encode

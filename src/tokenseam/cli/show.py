"""Prints what a model generates: streamed text, numbered outputs, log-probabilities or JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from tokenseam.cli.terminal import notify, write
from tokenseam.params import SamplingParams
from tokenseam.results import Output, Result, TokenLogprob
from tokenseam.text.table import text_or_bytes


def show(stream: Iterable[Result], params: SamplingParams, as_json: bool) -> None:
    """Print one prompt's stream. A single plain output is printed as it arrives."""
    from tokenseam.job import join_results

    live = params.n == 1 and not as_json
    pieces = []
    try:
        for piece in stream:
            pieces.append(piece)
            if live:
                write("".join(output.text for output in piece.outputs))
    finally:
        if live and pieces:
            write("\n")
    (result,) = join_results(pieces)
    if as_json:
        # Bytes become lists of numbers.
        write(json.dumps({"version": 1} | asdict(result), ensure_ascii=False, default=list) + "\n")
    else:
        if result.prompt_logprobs is not None:
            write("--- prompt\n" + _logprob_rows(result.prompt_logprobs[1:]))
        for output in result.outputs:
            if not live:
                score = "" if output.beam_score is None else f", score {output.beam_score:.4f}"
                write(f"--- output {output.index + 1}{score}\n{output.text}\n")
            if output.logprobs is not None:
                write("--- tokens\n" + _logprob_rows(output.logprobs))
    for output in result.outputs:
        if cause := _cut_cause(output, params):
            notify(f"{'the output' if params.n == 1 else f'output {output.index + 1}'} {cause}")


def _cut_cause(output: Output, params: SamplingParams) -> str | None:
    # A stop string may itself be spelled "bad_words".
    if output.stop_reason == "bad_words" and params.bad_words:
        return "ends early, because the model found no way around a banned word"
    if output.finish_reason != "length":
        return None
    if output.stop_reason == "structured_outputs":
        return "is unfinished, because no allowed token can continue its structure"
    if params.max_tokens is None:
        return "was cut at the end of the model's window"
    return f"was cut at the limit of {params.max_tokens} tokens: raise --max-tokens for more"


def _logprob_rows(tokens: Sequence[TokenLogprob | None]) -> str:
    rows = []
    for token in filter(None, tokens):
        top = "  ".join(f"{text_or_bytes(each.bytes)!r} {each.logprob:.4f}" for each in token.top)
        rows.append(
            f"{token.token_id:>7} {token.logprob:>9.4f}  {text_or_bytes(token.bytes)!r:<20}  {top}".rstrip() + "\n"
        )
    return "".join(rows)

"""`tokenseam generate --dataset`: answer every row of a file, and resume where an earlier run ended."""

from datetime import date
from pathlib import Path
from typing import Any

from tokenseam.batch.prompts import RowOptions
from tokenseam.batch.reply_file import digest, open_replies
from tokenseam.batch.run import BatchRun, count_rows
from tokenseam.batch.settings import as_stored, check_same_settings, chosen_params
from tokenseam.cli.terminal import notify, write
from tokenseam.errors import TokenseamError
from tokenseam.evaluation.execution.answer_store import weights_stamp
from tokenseam.evaluation.execution.work import codec_facts
from tokenseam.model_options import ModelOptions, is_url
from tokenseam.params import SamplingParams
from tokenseam.pipeline import Pipeline, load_pipeline


def generate_dataset(
    loading: ModelOptions, dataset: Path, output: Path, params: SamplingParams, as_chat: bool, system: str | None
) -> None:
    if not dataset.is_file():
        raise TokenseamError(f"there is no plain file at {dataset}: it is read twice, so save a pipe's rows first")
    if output.exists() and output.samefile(dataset):
        raise TokenseamError(f"{output} is the data set itself: give --output another file")
    with open_replies(output) as replies:
        total, kept = count_rows(dataset, replies), replies.count_answered()
        pipeline = load_pipeline(**vars(loading))
        # Options that no row can work with are refused once, and not for each row.
        pipeline.prepare([0], params)
        # A template may write the date, so a run that resumes on a later day keeps the first.
        today = (replies.settings or {}).get("template_date") or date.today().isoformat()
        chosen = {"chat": as_chat or None, "system": system, "template_date": today}
        settings = as_stored(_model_settings(loading, pipeline, params) | chosen | chosen_params(params))
        check_same_settings(replies, settings)
        if kept:
            notify(f"{output} already answers {kept:,} of the {total:,} rows")
        options = RowOptions(params, as_chat, system, date.fromisoformat(today))
        BatchRun(pipeline, dataset, replies, options, settings).answer(total, loading.max_num_seqs)
        replies.finish(total)
        answered, cut = replies.count_answered(), replies.count_cut()
    write(f"{output}: {answered:,} of {total:,} rows answered, {cut:,} cut short\n")
    if answered < total:
        raise TokenseamError(
            f"{total - answered:,} of the rows failed, and have an `error` in {output}: mend them in place and run "
            "the command again, which keeps the other replies"
        )


def _model_settings(loading: ModelOptions, pipeline: Pipeline, params: SamplingParams) -> dict[str, Any]:
    """People publish such files, so paths and addresses are left out, or stored as digests."""
    facts = codec_facts(pipeline.codec)
    return {
        "model": digest(weights_stamp(str(loading.model), loading.revision, loading.base)),
        "vocabulary": digest([facts["vocabulary_sha256"], facts["stop_token_ids"]]),
        "chat_template": (template := facts["chat_template_sha256"]) and template[:16],
        "backend": "remote" if is_url(pipeline.backend) else pipeline.backend,
        "backend_model": loading.backend_model and digest(loading.backend_model),
        "dtype": pipeline.dtype,
        "allow_control_text": loading.allow_control_text or None,
        "trust_remote_code": loading.trust_remote_code or None,
        # With a limit on tokens, a larger window only lets longer rows run.
        "max_model_len": pipeline.window if params.max_tokens is None else None,
    }

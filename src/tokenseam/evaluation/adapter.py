"""`TokenseamLM`: tokenseam as a model for lm-eval."""

import hashlib
import inspect
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import date
from itertools import groupby
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.models.utils import normalize_gen_kwargs

from tokenseam.errors import TokenseamError
from tokenseam.evaluation.execution.records import DocumentKey
from tokenseam.evaluation.execution.request_runner import RequestRunner
from tokenseam.evaluation.execution.work import codec_facts, local_model
from tokenseam.evaluation.settings import read_date
from tokenseam.llm import LLM
from tokenseam.params import Location, SamplingParams
from tokenseam.text.eval_prompts import ChatText

log = logging.getLogger(__name__)

# The generation_kwargs that mean the same to transformers or vLLM and to SamplingParams.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_DECODING = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
    *("num_beams", "length_penalty", "skip_special_tokens"),
)
# lm-eval's command passes these to every model, asked or not.
_BATCHING = ("batch_size", "max_batch_size", "device")


class TokenseamLM(LM):  # type: ignore[misc]
    """`pretrained` is a loaded `LLM`, or a model's name with any of `LLM`'s keywords."""

    def __init__(
        self,
        pretrained: LLM | Location | RequestRunner,
        *,
        pair_encoding: str = "joint",
        template_date: date | str | None = None,
        seed: int = DEFAULT_OTHER_SEED,
        progress: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        if unused := [name for name in _BATCHING if options.pop(name, None) is not None]:
            log.warning("tokenseam chooses its own batches and device, so %s has no effect.", " and ".join(unused))
        is_loaded = isinstance(pretrained, LLM | RequestRunner)
        if unknown := options.keys() - (() if is_loaded else inspect.signature(LLM).parameters.keys() - {"model"}):
            which = "a model that is already loaded" if is_loaded else "tokenseam"
            raise TokenseamError(f"{', '.join(sorted(unknown))} is no option for {which}: leave it out")
        if not isinstance(pretrained, RequestRunner):
            today = read_date(template_date)
            model = local_model(pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options))
            pretrained = RequestRunner(model, pair_encoding=pair_encoding, today=today, progress=progress)
        self._runner = pretrained
        self._seed = seed
        self._wrote_chats = False

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        self._warn_of_changed_chats(requests)
        # Choices are encoded together only within a document, so that no score depends on which others are run.
        questions = [
            (source, context, [request.args[1] for request in choices])
            for (source, context), choices in groupby(requests, lambda each: (_source(each), each.args[0]))
        ]
        return [score for choices in self._runner.score(questions) for score in choices]

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        return self._runner.score_texts([(_source(request), request.args[0]) for request in requests])

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        self._warn_of_changed_chats(requests)
        seen: Counter[DocumentKey] = Counter()
        prompts = []
        for request in requests:
            source = _source(request)
            seen[source] += 1
            # Each request gets its own seed, so that its output does not depend on the other tasks or documents.
            seed = int.from_bytes(hashlib.sha256(repr([self._seed, *source, seen[source]]).encode()).digest()[:7])
            prompts.append((source, request.args[0], sampling_params(request.args[1], seed)))
        return self._runner.generate(prompts)

    def apply_chat_template(self, chat_history: Sequence[Mapping[str, Any]], add_generation_prompt: bool = True) -> str:
        self._wrote_chats = True
        return self._runner.encoder.chat(chat_history, continues=not add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise TokenseamError(f"a template is chosen as the model loads: pass it chat_template={chat_template!r}")
        return self._runner.model.codec.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """A hash of the vocabulary, template and date, since lm-eval caches rendered chats under this name."""
        facts = repr([codec_facts(self._runner.model.codec), self._runner.today])
        return f"tokenseam-{hashlib.sha256(facts.encode()).hexdigest()[:16]}"

    def get_model_info(self) -> dict[str, Any]:
        """How the model was run. `simple_evaluate` adds this to its results' "config" entry."""
        return self._runner.config() | {"requests": self._runner.request_counts()}

    def _warn_of_changed_chats(self, requests: Sequence[Instance]) -> None:
        if self._wrote_chats:
            plain = {each.task_name: each.args[0] for each in requests if not isinstance(each.args[0], ChatText)}
            for task, text in plain.items():
                if self._runner.encoder.spells_control(text):
                    log.warning("%s edits its chats as text, so markers in their content count, as in lm-eval.", task)


def sampling_params(generation_kwargs: Mapping[str, Any], seed: int) -> SamplingParams:
    try:
        given = dict(normalize_gen_kwargs(dict(generation_kwargs)))
    except (TypeError, ValueError) as error:
        raise TokenseamError(f"generation_kwargs holds a value of the wrong kind ({error}): correct it") from error
    if unknown := given.keys() - {"until", "max_gen_toks", "do_sample", *_SAMPLING, *_DECODING}:
        raise TokenseamError(
            f"generation_kwargs sets {', '.join(sorted(unknown))}, which is not supported: "
            "take it out of --gen-kwargs, or of a copy of the task's YAML"
        )
    names = _DECODING + _SAMPLING if given["do_sample"] else _DECODING
    options: dict[str, Any] = {"temperature": 0.0} | {name: given[name] for name in names if name in given}
    stop = [text for text in given["until"] if text]
    return SamplingParams(max_tokens=given["max_gen_toks"], stop=stop, seed=seed, **options)


def _source(request: Instance) -> DocumentKey:
    return DocumentKey(request.task_name, request.doc_id)

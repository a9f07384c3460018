"""Warns that a context and its answer get other ids when they are encoded apart."""

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.probes import Evidence, Finding, Findings, probe

_PAIRS = (("Answer:", " A"), ("The capital of France is", " Paris"), ("Question: 2 + 2 =", " 4"))


@probe("pair-split", "a context and its answer")
def pair_split(model: CheckedModel) -> Findings:
    for context, answer in _PAIRS:
        joint, apart = model.encode(context + answer), model.encode(context) + model.encode(answer)
        if joint != apart:
            yield Finding(
                "warning",
                "A context and an answer that starts with a space get other ids apart than together. An evaluator that "
                "encodes them apart scores tokens that the model never saw there, and its accuracy falls.",
                Evidence(f"{context!r}, then {answer!r}", model.tokens(joint), model.tokens(apart)),
                "Encode the joined text and cut its ids, as Codec.encode_pair and tokenseam eval do.",
            )
            return

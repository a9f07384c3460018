"""The probes of a data set. Each reports its code's share of the one scan."""

from tokenseam.audit.dataset import faults
from tokenseam.audit.dataset.scan import ALWAYS_COMPARED, THEN_ONE_IN, DatasetScan
from tokenseam.audit.differences import counted
from tokenseam.audit.probes import Evidence, Finding, Findings, Probe, Skip, probe


def _found(scan: DatasetScan, code: str) -> Findings:
    for fault, count in scan.counts.items():
        if fault.code == code:
            rows = counted(scan.rows, "row")
            if fault is faults.AUTO_TOKENIZER and scan.compared_rows < scan.rows:
                rows = f"the {counted(scan.compared_rows, 'row')} compared, out of {scan.rows:,}"
            yield Finding(fault.severity, f"In {count:,} of {rows}, {fault.message}", scan.examples[fault], fault.fix)


def _counting(code: str, name: str) -> Probe:
    return probe(code, name)(lambda scan: _found(scan, code))


readable = _counting("data-row", "the rows' forms")
template = _counting("data-template", "the rows' ids")
stop = _counting("data-stop", "the stop ids")
bos = _counting("data-bos", "BOS")
labels = _counting("data-labels", "the labels")
control_text = _counting("data-control-text", "spelled control tokens")
prompt_labels = _counting("data-prompt-labels", "labels on prompts")
roles = _counting("data-role", "the roles")
empty_answers = _counting("data-empty-answer", "empty answers")


@probe("data-length", "the rows' lengths")
def length(scan: DatasetScan) -> Findings:
    if scan.max_length is None:
        raise Skip("give the trainer's length with --max-length")
    yield from _found(scan, "data-length")


@probe("data-tokenizer", "AutoTokenizer")
def auto_tokenizer(scan: DatasetScan) -> Findings:
    if scan.why_not_compared:
        raise scan.why_not_compared
    yield from _found(scan, "data-tokenizer")
    if scan.is_sampled and faults.AUTO_TOKENIZER not in scan.counts:
        yield Skip(
            f"only {scan.compared_rows:,} of {scan.rows:,} rows were compared: the first {ALWAYS_COMPARED:,}, and then "
            f"one in {THEN_ONE_IN}"
        )


@probe("data-pad", "the pad token")
def pad(scan: DatasetScan) -> Findings:
    model = scan.model
    if (pad_id := model.files.id_of(model.files.named.get("pad_token"))) in model.stop_ids[:1]:
        assert pad_id is not None
        yield Finding(
            "warning",
            "The pad token is the stop id. A collator that masks padding by its id, as transformers' "
            f"DataCollatorForLanguageModeling does, masks every stop id in these {counted(scan.rows, 'row')}.",
            Evidence("pad_token", "a token that ends nothing", model.tokens([pad_id])),
            "Train on rows with labels, under a collator that keeps them: TRL's own, or DataCollatorForSeq2Seq.",
        )

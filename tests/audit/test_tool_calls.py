import pytest
from planted import checked, finding, found
from round_trip import write_vocabulary
from small_templates import FORMS, MARKERS, UNREADABLE, template_of

CODES = {"warning template-tool-calls", "warning template-tool-results"}


def report_on(folder, template):
    markers = ["<|turn|>", "<|end|>", *MARKERS]
    return checked(write_vocabulary(folder, markers, eos_token="<|end|>", chat_template=template))


@pytest.mark.parametrize("form", FORMS)
def test_calls_that_cannot_be_read_back_are_reported(tmp_path, form):
    report = report_on(tmp_path, template_of(form, thinks=True, start="'<think>'"))
    assert found(report) & CODES == ({"warning template-tool-calls"} if form in UNREADABLE else set())
    assert not [each for each in report.skipped if each.code.startswith("template-tool")]


@pytest.mark.parametrize(
    ("kept", "case"), [("message.role != 'tool'", "a call and"), ("message.tool_call_id != 'probeidBB'", "two calls")]
)
def test_a_lost_result_is_reported(tmp_path, kept, case):
    report = report_on(tmp_path, template_of("tags").replace("in messages", f"in messages if {kept}"))
    assert found(report) & CODES == {"warning template-tool-results"}
    assert finding(report, "template-tool-results").evidence.input.startswith(case)

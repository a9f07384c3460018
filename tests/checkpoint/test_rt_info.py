import openvino
import pytest

from tokenseam import TokenseamError
from tokenseam.checkpoint.files import find_checkpoint
from tokenseam.checkpoint.rt_info import TOKENIZER_XML, read_rt_info


def test_it_reads_what_openvino_writes(tmp_path):
    template = "{% for m in messages %}\n\t<|a|>{{ m['content'] + \"&é\" }}\n{% endfor %}"
    parameter = openvino.opset15.parameter([1])
    parameter.get_rt_info()["eos_token_id"] = "9"
    model = openvino.Model([openvino.opset15.relu(parameter)], [parameter])
    model.set_rt_info(50256, "eos_token_id")
    model.set_rt_info(template, "chat_template")
    openvino.save_model(model, tmp_path / TOKENIZER_XML)
    info = read_rt_info(find_checkpoint(tmp_path))
    assert (info["eos_token_id"], info["chat_template"]) == ("50256", template)


def test_a_cut_file_is_refused(tmp_path):
    (tmp_path / TOKENIZER_XML).write_text("<net><rt_info>")
    with pytest.raises(TokenseamError, match="not valid XML"):
        read_rt_info(find_checkpoint(tmp_path))

import pytest
from fakes import fake_llm, random_model
from vocabularies import templated, user, with_markers_of, write_byte_level
from watching import scripted_model

from tokenseam import Codec, SamplingParams, TokenseamError
from tokenseam.text.stop_ids import END_OF_TURN


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("llama-3.2-3b-instruct", {128001, 128008, 128009}),
        ("yi-6b-chat", {2, 7}),
        ("phi-3-mini", {32000, 32007}),
        ("qwen-7b-chat", {151643}),
        ("qwen2.5-7b-instruct", {151643, 151645}),
        ("baichuan2-13b-chat", {2}),
        ("deepseek-coder-6.7b-instruct", {32021}),
        ("falcon", set()),
    ],
)
def test_real_models(real, name, ids):
    assert real(name).stop_token_ids == ids


def test_each_id_knows_its_sources(tmp_path):
    folder = write_byte_level(
        tmp_path,
        generation_config={"eos_token_id": [10, 11]},
        config={"eos_token_id": 11, "text_config": {"eos_token_id": 12}},
        tokenizer_config={"eos_token": {"content": "<|endoftext|>"}},
        special_tokens_map={"eos_token": "<|im_start|>"},
    )
    (folder / "openvino_tokenizer.xml").write_text('<net><rt_info><eos_token_id value="13"/></rt_info></net>')
    assert Codec.load(folder, "chatml", eos_token=["14", 15, "<|endoftext|>"]).stop_sources == {
        10: ["generation_config.json"],
        11: ["generation_config.json", "config.json"],
        12: ["config.json"],
        13: ["rt_info of openvino_tokenizer.xml"],
        0: ["tokenizer_config.json", "--eos-token"],
        1: ["special_tokens_map.json"],
        14: ["--eos-token"],
        15: ["--eos-token"],
        2: [END_OF_TURN],
    }


def test_without_a_source_only_generating_is_refused(real):
    llm = fake_llm(real("falcon"), random_model(65024))
    with pytest.raises(TokenseamError, match=r"generation_config.json.*rt_info.*GGUF.*--eos-token"):
        llm.generate("hi", SamplingParams(max_tokens=1))
    assert llm.score([("The sky is", " blue")])[0].logprob < 0
    assert real("falcon", eos_token="<|endoftext|>").require_stop_ids() == {11}


@pytest.mark.parametrize("given", ["two words", "", -1, 10**6, True, 2.0])
def test_a_given_eos_must_be_one_token(tmp_path, given):
    with pytest.raises(TokenseamError, match="not one token"):
        Codec.load(write_byte_level(tmp_path), eos_token=given)


@pytest.mark.parametrize("value", [-1, 10**6, "</s>", [[2]]])
def test_a_configs_eos_that_is_no_token_is_reported(tmp_path, caplog, value):
    assert not Codec.load(write_byte_level(tmp_path, config={"eos_token_id": value})).stop_token_ids
    assert "config.json names" in caplog.text


@pytest.mark.parametrize(
    ("turn", "tail", "ends"),
    [
        ("<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>", "", ["<|im_end|>"]),
        ("{{ m.role }}: {{ m.content }}<|im_end|>", "", ["<|im_end|>"]),
        ("{{ m.content }}{{ '<|im_end|>' if add_generation_prompt or not loop.last }}", "", ["<|im_end|>"]),
        ("{{ m.content }}{{ '<|endoftext|>' if loop.last else '<|im_end|>' }}", "", ["<|endoftext|>"]),
        ("{{ m.content }}{{ '<' ~ '/think>' }}", "", ["</think>"]),
        ("<|im_start|>{{ m.role }} {{ m.content }}", "<|im_start|>assistant", []),
        ("{{ '<|im_start|>' if m.role == 'user' else '<think>' }}{{ m.content }}", "<think>", []),
        ("{{ m.role }}: {{ m.content }}\n", "{{ '<think>' if add_generation_prompt }}", []),
        ("{{ m.content }}ü\n", "", []),
    ],
)
def test_the_end_of_turn_is_never_an_opener(tmp_path, turn, tail, ends):
    codec = templated(tmp_path, "{% for m in messages %}" + turn + "{% endfor %}" + tail)
    assert [codec.decode([token]) for token in codec.stop_token_ids] == ends


def test_a_stop_id_that_is_ordinary_text_stays_text(tmp_path):
    plain = Codec.load(write_byte_level(tmp_path), "chatml")
    codec = Codec.load(tmp_path, "chatml", eos_token="\n")
    assert codec.stop_token_ids == {2, *plain.encode("\n")}
    assert codec.encode_chat(user("a\nb")) == plain.encode_chat(user("a\nb"))


def test_an_end_of_turn_that_closes_the_reasoning_too_ends_only_the_answer(shared, tmp_path):
    source = (shared / "templates/2026/upstage-Solar-Open-100B.jinja").read_text()
    codec = Codec.load(with_markers_of(tmp_path, source, ["<|endoftext|>", "<|flush|>", "<|calls|>"]))
    assert codec.decode(sorted(codec.stop_token_ids)) == "<|endoftext|><|calls|><|flush|>"
    turn = "<|think|>Hm.<|end|><|begin|>assistant<|content|>Hello<|end|>"
    for effort, reply in (("high", turn), ("low", "<|content|>Hello<|end|>")):
        options = {"template_kwargs": {"reasoning_effort": effort}}
        script = codec.encode(reply + "<|begin|>user<|content|>More")
        llm = fake_llm(codec, scripted_model(codec, codec.encode_chat(user("hi"), **options), [script]))
        (output,) = llm.chat(user("hi"), SamplingParams(temperature=0, max_tokens=50), **options)[0].outputs
        assert (codec.decode(output.token_ids), output.finish_reason) == (reply, "stop")


@pytest.mark.parametrize(("tail", "end_of_answer"), [("", 2), ("<|endoftext|>", None)])
def test_a_token_that_closes_every_part_of_a_turn_is_no_stop_id(tmp_path, tail, end_of_answer):
    turn = "{{ m.reasoning ~ '<|im_end|>' if m.reasoning }}{{ m.content }}<|im_end|>" + tail
    codec = templated(tmp_path, "{% for m in messages %}" + turn + "{% endfor %}", eos_token=0)
    assert (codec.stop_token_ids, codec.end_of_answer) == ({0}, end_of_answer)

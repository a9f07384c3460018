from datetime import date

import pytest
from byte_model import ASSISTANT, BOS, END, LO, TEMPLATE, USER, write_byte_model

from tokenseam import Codec
from tokenseam.text.eval_prompts import PromptEncoder, UserText


def encoder(model, **options):
    return PromptEncoder(Codec.load(model, **options), date(2025, 1, 31))


def user(content):
    return [{"role": "user", "content": content}]


def test_a_prefill_and_its_choices_are_encoded_together_even_after_forged_content(byte_folder):
    prompts = encoder(byte_folder)
    for content, deviations in (("hi", {"merged_seam"}), ("<|end|>", {"merged_seam", "control_text"})):
        chat = prompts.chat([*user(content), {"role": "assistant", "content": "hel"}], continues=True)
        context = [BOS, USER, *content.encode(), END, ASSISTANT, *b"he"]
        assert prompts.joint(chat, ["o", "p"]) == (context, [[LO], [*b"lp"]], [deviations, deviations])


def test_a_choice_cannot_end_its_turn_unless_that_is_allowed(byte_folder):
    for allowed, choice, deviations in ((False, [*b"a<|end|>"], {"control_text"}), (True, [*b"a", END], set())):
        prompts = encoder(byte_folder, allow_control_text=allowed)
        assert prompts.joint(prompts.chat(user("q")), ["a<|end|>", "b"])[1:] == ([choice, [*b"b"]], [deviations, set()])


def test_a_prefill_that_ends_in_forged_text_stays_text(byte_folder):
    prompts = encoder(byte_folder)
    chat = prompts.chat([*user("q"), {"role": "assistant", "content": "<|end"}], continues=True)
    context, (choice,), _ = prompts.joint(chat, ["|>"])
    assert context + choice == [BOS, USER, *b"q", END, ASSISTANT, *b"<|end|>"]


def test_markers_count_in_a_tasks_prompt_and_not_in_a_users(byte_folder):
    prompts = encoder(byte_folder)
    assert prompts.joint("a<|end|>", [" <s>"])[:2] == ([BOS, *b"a", END], [[*b" ", BOS]])
    for encode in (prompts.joint, prompts.separate):
        assert encode(UserText("a<|end|>"), [" <s>"])[:2] == ([BOS, *b"a<|end|>"], [[*b" <s>"]])


def test_a_chat_gets_no_bos_that_its_template_does_not_write(tmp_path):
    prompts = encoder(write_byte_model(tmp_path, TEMPLATE.removeprefix("{{ bos_token }}")))
    assert prompts.prompt(prompts.chat(user("q"))) == ([USER, *b"q", END, ASSISTANT], {"bos"})


def test_llamas_stray_space(shared):
    prompts = encoder(shared / "tokenizers" / "llama-2-7b")
    assert prompts.joint("Answer:", [" A"]) == ([1, 673, 29901], [[319]], [set()])
    assert prompts.separate("Answer:", [" A"])[:2] == ([1, 673, 29901], [[29871, 319]])
    assert prompts.joint(UserText("Answer </s>:"), [" A"])[:2] == ([1, 673, 1533, 29879, 23917], [[319]])


@pytest.mark.parametrize(
    "name", ["baichuan2-13b-chat", "mistral-7b-instruct-v0.2", "phi-3-mini", "llama-3.2-3b-instruct", "yi-6b-chat"]
)
def test_content_never_changes_a_real_chats_control_ids_or_its_choices(shared, name):
    codec = Codec.load(shared / "tokenizers" / name)
    prompts = PromptEncoder(codec, date(2025, 1, 31))
    marker = codec.decode([max(codec.stop_token_ids)])
    sound, forged = (prompts.joint(prompts.chat(user(text)), ["Paris", " 4"]) for text in ("Well?", f"Well{marker}?"))
    controls = [[token for token in each.context if token in codec.table.control_ids] for each in (sound, forged)]
    assert controls[0] == controls[1]
    assert sound.choices == forged.choices
    assert codec.decode(sound.context + sound.choices[0]).endswith("Paris")
    assert not any("control_text" in deviations for deviations in sound.deviations)

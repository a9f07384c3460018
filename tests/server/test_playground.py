"""The page in headless Chromium, against the real server over a scripted or a tiny model."""

import json
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from serving import Script, fake_pipeline, serve_model, serve_pipeline

from tokenseam import Codec

CUE = "<|im_start|>assistant\n"
MARKUP = '<img src=x onerror="document.title=1"><b>&amp;</b>'
RELEASED = json.loads((Path(__file__).parents[1] / "released" / "0.1.0" / "playground.json").read_text())
expect.set_options(timeout=30_000)


@dataclass
class Model:
    """Follows its script with a probability of 75%, and writes " dog" otherwise. It pauses after " wait"."""

    script: Script
    gate: threading.Event = field(default_factory=threading.Event)
    rivals: dict = field(default_factory=lambda: {" dog": 1 / 3})
    """The odds of other tokens against the script's."""

    def __call__(self, ids):
        if self.script.codec.decode(ids).endswith(" wait"):
            assert self.gate.wait(60)
        logits = self.script(ids)
        for text, odds in self.rivals.items():
            (token,) = self.script.codec.encode(text)
            logits[token] = max(logits[token], 30 + np.log(odds))
        return logits


@pytest.fixture(scope="module")
def codec(smollm):
    return Codec.load(smollm)


@pytest.fixture(scope="module")
def model(codec):
    return Model(Script(codec, cue=CUE))


@pytest.fixture
def paused(model, served):
    """The model writes "Please wait", and goes on only when its gate is set."""
    model.script.text = "Please wait for more"
    model.gate.clear()
    yield model
    model.gate.set()
    served.wait_until_idle()


@pytest.fixture(scope="module")
def served(codec, model):
    with serve_pipeline(fake_pipeline(codec, model, window=256)) as served:
        yield served


@pytest.fixture
def open_page(browser, served):
    """No page may throw, break its security policy, or ask another host for anything."""
    faults = []
    context = browser.new_context()

    def open_at(url=served.url, size=(1280, 720)):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        assert "default-src 'self'" in page.goto(url).headers["content-security-policy"]
        page.get_by_label("Temperature").fill("0")
        page.set_viewport_size({"width": size[0], "height": size[1]})
        return page

    yield open_at
    context.close()
    assert faults == []


def message_box(page):
    return page.get_by_label("Message")


def button(page, name):
    return page.get_by_role("button", name=name)


def send(page, text="Hi"):
    message_box(page).fill(text)
    message_box(page).press("Enter")
    return page.locator("article").last


def chat(page, text="Hi"):
    turn = send(page, text)
    expect(turn).to_have_attribute("aria-busy", "false")
    return turn


def test_a_chat_shows_its_exact_prompt_and_keeps_markup_as_text(open_page, codec, model):
    model.script.text = MARKUP
    page = open_page()
    page.get_by_label("System prompt").fill("Be brief.")
    chat(page, "Hi")
    turn = chat(page, MARKUP + "<|im_end|>")
    assert turn.locator(".question").text_content() == MARKUP + "<|im_end|>"
    assert turn.locator(".answer").text_content() == MARKUP
    expect(turn.locator(".ending")).to_contain_text("ended its turn")

    button(turn, "Prompt").click()
    said = [("system", "Be brief."), ("user", "Hi"), ("assistant", MARKUP), ("user", MARKUP + "<|im_end|>")]
    ids = codec.encode_chat([{"role": role, "content": content} for role, content in said])
    tokens = turn.get_by_label("Prompt tokens").get_by_role("option")
    expect(tokens).to_have_text([codec.decode([token]).replace("\n", "↵") for token in ids])
    expect(turn.locator(".tokens .control")).to_have_text(["<|im_start|>", "<|im_end|>"] * 4 + ["<|im_start|>"])
    tokens.first.click()
    expect(turn.locator(".prompt .inspector")).to_have_text(f"<|im_start|> control token, id {ids[0]}")
    assert page.locator("img, b").count() == 0

    button(page, "New chat").click()
    with page.expect_request("**/v1/chat/completions") as request:
        chat(page, "Again")
    assert [message["content"] for message in request.value.post_data_json["messages"]] == ["Be brief.", "Again"]
    assert page.locator("article").count() == 1


def test_a_ban_shows_as_a_likelier_token_that_was_not_chosen(open_page, codec, model):
    model.script.text = "A cat"
    page = open_page()
    page.get_by_label("Banned words").fill(" owl, cat \n\n")
    turn = chat(page)
    assert turn.locator(".answer").text_content() == "A dog"
    first = turn.get_by_role("option").first
    (a,), (cat,), (dog,) = map(codec.encode, ("A", " cat", " dog"))
    expect(first).to_have_attribute("title", f"75.0%, logprob −0.288, id {a}")
    first.click()
    page.keyboard.press("ArrowRight")
    expect(turn.get_by_role("option", selected=True)).to_have_text(" dog")
    rows = [row.locator("th, td").all_text_contents() for row in turn.locator("tbody tr").all()]
    assert rows[:2] == [["␣cat", str(cat), "75.0%", "−0.288"], ["␣dog chosen", str(dog), "25.0%", "−1.386"]]
    assert rows[2][2:] == ["<0.0001%", "−30.288"]


def test_a_character_spread_over_tokens_is_drawn_once(open_page, codec, model):
    model.script.text = "🦜"
    count = len(codec.encode("🦜"))
    turn = chat(open_page(), "🦜")
    button(turn, "Prompt").click()
    expect(turn.locator(f'[data-tokens="{count}"]')).to_have_text(["🦜", "🦜"])
    button(turn, "Reply").click()
    parrot = turn.get_by_label("Reply tokens").get_by_role("option").first
    assert parrot.get_attribute("title").startswith(f"{0.75**count:.1%}")
    parrot.click()
    assert "".join(turn.locator(".chosen code").all_text_contents()).replace("›‹", "·") == "‹F0·9F·A6·9C›"


@pytest.mark.parametrize(
    ("label", "value", "answer", "ending"),
    [("Stop strings", "x\n\\nt", "One", "the stop string ↵t."), ("Max tokens", "1", "One", "the limit of max tokens")],
)
def test_it_says_why_a_reply_stopped(open_page, model, label, value, answer, ending):
    model.script.text = "One\ntwo"
    page = open_page()
    page.get_by_label(label).fill(value)
    turn = chat(page)
    assert turn.locator(".answer").text_content() == answer
    expect(turn.locator(".ending")).to_contain_text(ending)


def test_a_reply_streams_and_the_stop_button_ends_its_work(open_page, served, paused):
    page = open_page()
    turn = send(page)
    expect(turn.locator(".answer")).to_have_text("Please wait")
    with page.expect_event("requestfailed"):
        button(page, "Stop").click()
    paused.gate.set()
    expect(turn.locator(".ending")).to_have_text("Stopped by you.")
    expect(button(page, "Send")).to_be_enabled()
    served.wait_until_idle()
    assert turn.locator(".answer").text_content() == "Please wait"


def test_an_error_is_shown_and_the_message_is_given_back(open_page):
    page = open_page()
    send(page, "word " * 300)
    expect(page.get_by_role("alert")).to_contain_text("Shorten it to fit the model's window of 256 tokens")
    expect(message_box(page)).to_have_value("word " * 300)
    assert page.locator("article").count() == 0
    chat(page)
    expect(page.locator("#error")).to_be_empty()


def test_an_api_key_reasoning_and_a_server_that_has_gone(open_page, smollm, codec, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text(codec.chat_template + "{{ '<think>' if add_generation_prompt }}")
    thinking = Codec.load(smollm, template)
    with serve_pipeline(fake_pipeline(thinking, Script(thinking, "Hm.</think>Yes.", "<think>")), api_keys=["k"]) as up:
        page = open_page(up.url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        page.get_by_label("API key").fill(" k ")
        turn = chat(page)
        assert turn.locator(".reasoning p, .answer").all_text_contents() == ["Hm.", "Yes."]
        expect(page.locator("#model")).to_have_text("fake")
    send(page)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_a_narrow_screen_folds_the_settings_and_never_scrolls_sideways(open_page, model):
    model.script.text = "w" * 100
    page = open_page()
    page.get_by_label("Top p").fill("7")
    page.set_viewport_size({"width": 320, "height": 640})
    expect(page.get_by_label("Top p")).to_be_hidden()
    send(page)
    expect(page.get_by_label("Top p")).to_be_focused()
    page.get_by_label("Top p").clear()
    chat(page, "x" * 100).get_by_role("option").first.click()
    expect(page.get_by_label("Top p")).to_be_hidden()
    assert page.locator("html, #scroller").evaluate_all("parts => parts.map(part => part.scrollWidth)") == [320, 320]
    button(page, "Settings").click()
    expect(page.get_by_label("Top p")).to_be_visible()


def double_click(page, name):
    """With a person's pause between the clicks, in which the page has time to change."""
    box = button(page, name).bounding_box()
    page.mouse.dblclick(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, delay=100)


def test_a_double_click_on_send_or_stop_does_its_job_once(open_page, paused):
    page = open_page()
    message_box(page).fill("Hi")
    double_click(page, "Send")
    expect(page.locator(".answer")).to_have_text("Please wait")
    expect(page.locator("article")).to_have_attribute("aria-busy", "true")
    message_box(page).fill("A draft")
    double_click(page, "Stop")
    expect(page.locator(".ending")).to_have_text(["Stopped by you."])
    expect(message_box(page)).to_have_value("A draft")


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(open_page, model):
    model.script.text = "A cat"
    page = open_page()
    page.get_by_label("Banned words").fill("cat")
    page.get_by_label("inside other words").check()
    page.get_by_label("any letter case").uncheck()
    chat(page, "One")
    chat(page, "Two")
    message_box(page).fill("A draft")
    before = page.locator("#turns").inner_text()
    page.reload()
    expect(message_box(page)).to_have_value("A draft")
    assert page.locator("#turns").inner_text() == before
    with page.expect_request("**/v1/chat/completions") as request:
        chat(page, "Three")
    sent = request.value.post_data_json
    assert [message["content"] for message in sent["messages"]] == ["One", "A dog", "Two", "A dog", "Three"]
    names = ("temperature", "bad_words", "bad_words_match_inside", "bad_words_ignore_case")
    assert [sent[name] for name in names] == [0, ["cat"], True, False]
    assert open_page().locator("article").count() == 0

    button(page, "New chat").click()
    page.reload()
    assert page.locator("article").count() == 0


def test_a_reload_during_a_reply_keeps_what_has_come(open_page, paused):
    page = open_page()
    expect(send(page).locator(".answer")).to_have_text("Please wait")
    page.reload()
    expect(page.locator(".answer, .ending")).to_have_text(["Please wait", "Stopped by a reload."])
    send(page, "Go on")  # The model is still paused, so nothing of this reply comes.
    expect(page.locator("article")).to_have_count(2)
    page.reload()
    expect(message_box(page)).to_have_value("Go on")
    expect(page.locator("article")).to_have_count(1)


def reload_with(page, stored):
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in stored.items()}
    page.evaluate("texts => Object.assign(sessionStorage, texts)", texts)
    page.reload()


def test_what_a_release_stored_is_read(open_page):
    page = open_page()
    reload_with(page, RELEASED)
    expect(page.locator(".question, .answer")).to_have_text(["Hi", "A dog"])
    expect(page.locator(".facts")).to_have_text("Banned cat in any letter case.The model ended its turn.")
    expect(page.get_by_role("option")).to_have_text(["A", " dog", "<|im_end|>"])
    expect(message_box(page)).to_have_value("A draft")
    expect(page.get_by_label("Banned words")).to_have_value("cat")
    expect(page.locator("#storage-notice")).to_be_empty()


def test_damage_to_what_is_stored_costs_only_the_damaged_part(open_page, model):
    model.script.text = "Yes"
    page, saved = open_page(), RELEASED["tokenseam.chat"]
    (turn,) = saved["turns"]
    for damaged in (json.dumps(saved)[:-9], "null", saved | {"version": 2}, saved | {"turns": [turn | {"answer": 5}]}):
        reload_with(page, RELEASED | {"tokenseam.chat": damaged})
        expect(page.locator("#storage-notice")).to_have_text("The saved chat could not be read.")
        expect(message_box(page)).to_have_value("A draft")
        assert page.locator("article").count() == 0
    without_tokens = saved | {"turns": [turn | {"tokens": {"prompt": [], "reply": [None]}}]}
    reload_with(page, {"tokenseam.chat": without_tokens, "tokenseam.form": "[]"})
    expect(page.locator("#storage-notice")).to_have_text("The saved settings and draft could not be read.")
    expect(page.locator("article")).to_contain_text("tokens were not kept")
    page.get_by_label("Temperature").fill("0")
    chat(page)
    expect(page.locator(".answer")).to_have_text(["A dog", "Yes"])


def test_where_storage_runs_out_old_tokens_go_first_and_then_the_page_says_so(open_page, model):
    model.script.text = "Yes"
    page = open_page()
    fill_up = """spare => {
        sessionStorage.spare = "x".repeat(spare);
        for (let size = 1 << 22; size; size >>= 1) {
            try { sessionStorage[`${spare} ${size}`] = "x".repeat(size); } catch {}
        }
        sessionStorage.removeItem("spare");
    }"""
    chat(page, "One")
    page.evaluate(fill_up, 1500)
    chat(page, "Two")
    page.reload()
    expect(page.locator(".question")).to_have_text(["One", "Two"])
    expect(page.locator(".panel-buttons")).to_contain_text(["tokens were not kept", "Reply 2 tokens"])
    page.evaluate("sessionStorage.removeItem('tokenseam.chat')")
    page.evaluate(fill_up, 50)
    chat(page, "Three")
    expect(page.locator("#storage-notice")).to_contain_text("cannot store the chat")


def test_a_ban_holds_in_any_case_and_without_its_space_unless_it_is_told_otherwise(open_page, model, monkeypatch):
    model.script.text = "The city of Paris"
    monkeypatch.setattr(model, "rivals", {"Paris": 0.9, " par": 0.8, " dog": 0.3})
    page = open_page()
    page.get_by_label("Banned words").fill("Paris, PAR")
    turn = chat(page)
    expect(turn.locator(".answer")).to_have_text("The city of dog")
    expect(turn.locator(".bans")).to_have_text("Banned Paris PAR in any letter case.")
    page.get_by_label("any letter case").uncheck()
    expect(chat(page).locator(".answer")).to_have_text("The city of par")
    page.get_by_label("Banned words").fill("ar")
    page.get_by_label("inside other words").check()
    expect(chat(page).locator(".answer")).to_have_text("The city of dog")
    expect(page.locator(".bans").last).to_have_text("Banned ar in this letter case, also inside words.")


def test_bans_are_read_as_a_word_file_is_and_shown(open_page, model):
    model.script.text = "In Paris"
    page = open_page()
    bans, read = page.get_by_label("Banned words"), page.locator("#bans-read")
    for text, entries in {'"Paris"': ["Paris"], "Paris; France": ["Paris", "France"]}.items():
        bans.fill(text)
        expect(read.locator(".ban")).to_have_text(entries)
        turn = chat(page)
        expect(turn.locator(".answer")).to_have_text("In dog")
        expect(turn.locator(".ban")).to_have_text(entries)
    bans.fill("\n".join(["<b>cat*", *map(str, range(20))]))
    expect(read).to_contain_text("and 9 more")
    expect(read.locator(".warning")).to_contain_text("'<b>cat*' is not read as a pattern")
    bans.fill("cat\ndog, owl")
    expect(read).to_contain_text("Banned words, line 2, could be one phrase")
    send(page, "Again")
    expect(page.get_by_role("alert")).to_contain_text("Banned words, line 2")
    expect(message_box(page)).to_have_value("Again")


def test_a_key_is_asked_for_in_view_told_from_a_wrong_one_and_never_stored(open_page, byte_codec):
    with serve_pipeline(fake_pipeline(byte_codec, Script(byte_codec, "Yes")), api_keys=["secret"]) as locked:
        assert locked.http.post("/playground/bans", json={"text": "cat"}).status_code == 401
        page = open_page(locked.url, size=(390, 660))
        key = page.get_by_label("API key")
        expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
        expect(key).to_be_in_viewport(ratio=1)
        for typed, said in {"wrong": "refused this key", "“secret”": "Paste it again"}.items():
            key.fill(typed)
            key.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text(said)
        key.fill("secret")
        button(page, "Connect").click()
        expect(key).to_be_hidden()
        expect(chat(page).locator(".answer")).to_have_text("Yes")
        assert "secret" not in page.evaluate(
            "JSON.stringify([sessionStorage, localStorage, document.cookie, location])"
        )
        page.reload()
        expect(key).to_be_focused()
        expect(key).to_be_empty()
        expect(page.locator(".answer")).to_have_text("Yes")


def test_a_full_window_offers_a_new_chat_and_keeps_the_message(open_page, model):
    model.script.text = "Yes and yes and yes and yes and yes and yes and yes"
    page = open_page()
    expect(chat(page, "word " * 218).locator(".ending")).to_contain_text("the window is full")
    expect(page.locator("#usage")).to_have_text("256 of 256 tokens")
    send(page, "More")
    expect(page.get_by_role("alert")).to_have_text("This chat has filled the model's window of 256 tokens.")
    button(page, "Start a new chat").click()
    expect(page.locator("#error")).to_be_empty()
    button(page, "Send").click()
    expect(page.locator(".question, .answer")).to_have_text(["More", model.script.text])


@pytest.mark.parametrize("size", [(390, 560), (1280, 720)])
def test_the_end_of_a_long_reply_stays_in_view(open_page, scripted_server, size):
    served, script = scripted_server
    script.text, script.cue = "A line.\n" * 50 + "End.", "<|assistant|>"
    page = open_page(served.url, size)
    answer = chat(page).locator(".answer")
    assert answer.text_content() == script.text
    text, view = answer.bounding_box(), page.locator("#scroller").bounding_box()
    assert 0.49 < (text["y"] + text["height"] - view["y"]) / view["height"] < 1


def test_a_reader_who_scrolls_back_is_left_there(open_page, paused):
    paused.script.text = "One\n" * 20 + "Please wait for\nmore"
    page = open_page(size=(390, 560))
    turn = send(page)
    expect(turn.locator(".answer")).to_contain_text("Please wait")
    assert page.locator("#scroller").evaluate("part => { const was = part.scrollTop; part.scrollTop = 0; return was }")
    paused.gate.set()
    expect(turn).to_have_attribute("aria-busy", "false")
    assert page.locator("#scroller").evaluate("part => part.scrollTop") == 0


def test_no_probability_is_rounded_to_certainty(open_page, model, monkeypatch):
    model.script.text = "Yes"
    page = open_page()
    for share, shown in {0.99987: "99.987%, logprob −1.3e−4", 0.995: "99.50%", 1 - 1e-8: ">99.9999%"}.items():
        monkeypatch.setattr(model, "rivals", {" dog": (1 - share) / share})
        assert chat(page).get_by_role("option").first.get_attribute("title").startswith(shown)


def test_a_tiny_models_tokens_are_shown_as_the_api_gives_them(open_page, byte_folder):
    with serve_model(byte_folder, "--dtype", "float32") as tiny:
        request = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 1, "logprobs": True}
        (choice,) = tiny.http.post("/v1/chat/completions", json=request | {"return_token_ids": True}).json()["choices"]
        page = open_page(tiny.url)
        page.get_by_label("Max tokens").fill("1")
        chat(page).get_by_role("option").click()
        token, _, logprob = page.locator(".chosen td").all_text_contents()
        assert [int(token)] == choice["token_ids"]
        assert logprob.replace("−", "-") == f"{choice['logprobs']['content'][0]['logprob']:.3f}"

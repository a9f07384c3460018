"""The page in headless Chromium, against the real server over a scripted model."""

import shutil
import threading
from dataclasses import dataclass

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from serving import Script, fake_pipeline, serve_pipeline

from tokenseam import Codec

CUE = "<|im_start|>assistant\n"
MARKUP = '<img src=x onerror="document.title=1"><b>&amp;</b>'
expect.set_options(timeout=30_000)


@dataclass
class Model:
    """Follows its script with a probability of 75%, and writes " dog" otherwise."""

    script: Script
    gate: threading.Event

    def __call__(self, ids):
        if self.script.codec.decode(ids).endswith(" wait"):
            assert self.gate.wait(60)
        logits = self.script(ids)
        logits[self.script.codec.encode(" dog")] = 30 - np.log(3)
        return logits


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on the PATH, and scripts/test --all")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def codec(smollm):
    return Codec.load(smollm)


@pytest.fixture(scope="module")
def model(codec):
    return Model(Script(codec, cue=CUE), threading.Event())


@pytest.fixture(scope="module")
def served(codec, model):
    with serve_pipeline(fake_pipeline(codec, model, window=256)) as served:
        yield served


@pytest.fixture
def open_page(browser, served):
    """No page may throw, break its security policy, or ask another host for anything."""
    faults = []
    context = browser.new_context()

    def open_at(url=served.url):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        assert "default-src 'self'" in page.goto(url).headers["content-security-policy"]
        page.get_by_label("Temperature").fill("0")
        return page

    yield open_at
    context.close()
    assert faults == []


def send(page, text="Hi"):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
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

    turn.locator(".prompt summary").click()
    said = [("system", "Be brief."), ("user", "Hi"), ("assistant", MARKUP), ("user", MARKUP + "<|im_end|>")]
    ids = codec.encode_chat([{"role": role, "content": content} for role, content in said])
    tokens = turn.get_by_label("Prompt tokens").get_by_role("option")
    expect(tokens).to_have_text([codec.decode([token]).replace("\n", "↵") for token in ids])
    expect(turn.locator(".tokens .control")).to_have_text(["<|im_start|>", "<|im_end|>"] * 4 + ["<|im_start|>"])
    tokens.first.click()
    expect(turn.locator(".prompt .inspector")).to_have_text(f"<|im_start|> control token, id {ids[0]}")
    assert page.locator("img, b").count() == 0

    page.get_by_role("button", name="New chat").click()
    with page.expect_request("**/v1/chat/completions") as request:
        chat(page, "Again")
    assert [message["content"] for message in request.value.post_data_json["messages"]] == ["Be brief.", "Again"]
    assert page.locator("article").count() == 1


def test_a_ban_shows_as_a_likelier_token_that_was_not_chosen(open_page, model):
    model.script.text = "A cat"
    page = open_page()
    page.get_by_label("Banned words").fill(" owl, cat \n\n")
    turn = chat(page)
    assert turn.locator(".answer").text_content() == "A dog"
    first = turn.get_by_role("option").first
    expect(first).to_have_attribute("title", "75.0%")
    first.click()
    page.keyboard.press("ArrowRight")
    expect(turn.get_by_role("option", selected=True)).to_have_text(" dog")
    assert turn.get_by_role("row").all_text_contents()[:2] == ["␣cat75.0%", "␣dog chosen25.0%"]


def test_a_character_spread_over_tokens_is_drawn_once(open_page, codec, model):
    model.script.text = "🦜"
    count = len(codec.encode("🦜"))
    turn = chat(open_page(), "🦜")
    turn.locator(".prompt summary").click()
    expect(turn.locator(f'[data-tokens="{count}"]')).to_have_text(["🦜", "🦜"])
    parrot = turn.get_by_label("Reply tokens").get_by_role("option").first
    expect(parrot).to_have_attribute("title", f"{0.75**count:.1%}")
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


def test_a_reply_streams_and_the_stop_button_ends_its_work(open_page, served, model):
    model.script.text = "Please wait for more"
    page = open_page()
    turn = send(page)
    try:
        expect(turn.locator(".answer")).to_have_text("Please wait")
        with page.expect_event("requestfailed"):
            page.get_by_role("button", name="Stop").click()
    finally:
        model.gate.set()
    expect(turn.locator(".ending")).to_have_text("Stopped by you.")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    served.wait_until_idle()
    assert turn.locator(".answer").text_content() == "Please wait"


def test_an_error_is_shown_and_the_message_is_given_back(open_page):
    page = open_page()
    send(page, "word " * 300)
    expect(page.get_by_role("alert")).to_contain_text("256 tokens")
    expect(page.get_by_label("Message")).to_have_value("word " * 300)
    assert page.locator("article").count() == 0
    chat(page)
    expect(page.locator("#error")).to_be_empty()


def test_an_api_key_reasoning_and_a_server_that_has_gone(open_page, smollm, codec, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text(codec.chat_template + "{{ '<think>' if add_generation_prompt }}")
    thinking = Codec.load(smollm, template)
    with serve_pipeline(fake_pipeline(thinking, Script(thinking, "Hm.</think>Yes.", "<think>")), api_keys=["k"]) as up:
        page = open_page(up.url)
        expect(page.get_by_role("alert")).to_contain_text("needs its API key")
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
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Top p")).to_be_visible()

// Text from the user or the model reaches the page only through `append` and `textContent`, never as markup.

const ALTERNATIVES = 5;
const BANDS = [[0.9, "sure"], [0.5, "likely"], [0.1, "unsure"], [-1, "rare"]];
const SYMBOLS = { "\n": "↵", "\r": "␍", "\t": "⇥" };
const ESCAPES = { n: "\n", t: "\t", "\\": "\\" };

const byId = (id) => document.getElementById(id);
const settings = byId("settings");
const message = byId("message");
const history = [];
let running = null;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// The server

async function call(path, body, signal) {
  const key = settings.elements.key.value.trim();
  if (/[^ -~]/.test(key)) throw new Error("The API key holds a character that a header cannot carry: paste it again.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server cannot be reached: check that it is still running.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs its API key: enter it in the settings.");
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function loadModel(signal) {
  const { data } = await (await call("v1/models", undefined, signal)).json();
  byId("model").textContent = data[0].id;
  return data[0].id;
}

function options() {
  const { bans, stops } = settings.elements;
  const numbers = [...byId("sampling").elements].filter((input) => input.value !== "");
  const unescaped = (line) => line.replace(/\\([nt\\])/g, (_, letter) => ESCAPES[letter]);
  return {
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    bad_words: bans.value.split(/[\n,，]/).map((word) => word.trim()).filter(Boolean),
    stop: stops.value.split("\n").filter(Boolean).map(unescaped),
  };
}

// Spelling tokens

const hex = (code) => code.toString(16).toUpperCase().padStart(2, "0");
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const visible = (text) => text.replace(/[\p{Cc}\p{Cf}]/gu, (c) => SYMBOLS[c] ?? `‹U+${hex(c.codePointAt(0))}›`);
const quoted = (text) => element("code", "", visible(text).replaceAll(" ", "␣"));

function spell(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(Uint8Array.from(bytes));
  } catch {
    return `‹${bytes.map(hex).join("·")}›`;
  }
}

/** The server writes a token that is not whole characters as `bytes:\xe6\x9d`. */
function bytesOf(spelling) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(spelling)) return [...new TextEncoder().encode(spelling)];
  return spelling.split("\\x").slice(1).map((digits) => parseInt(digits, 16));
}

function endsInsideCharacter(bytes) {
  const decoder = new TextDecoder();
  decoder.decode(Uint8Array.from(bytes), { stream: true });
  return decoder.decode() !== "";
}

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.1 ? "<0.1%" : `${value.toFixed(1)}%`;
}

// Lists of tokens

/**
 * Fills a panel with tokens, of which the mouse or the arrow keys select one to inspect. Tokens that share a character
 * are drawn as one. `present` gives such a group its class and tooltip, and `describe` its part of the inspector.
 */
function tokenList(panel, present, describe) {
  const list = panel.querySelector(".tokens");
  const groups = new Map();
  let pending = [];
  let selected = null;

  list.addEventListener("focusin", ({ target }) => {
    if (!groups.has(target)) return;
    Object.assign(selected, { tabIndex: -1, ariaSelected: "false" });
    selected = Object.assign(target, { tabIndex: 0, ariaSelected: "true" });
    const group = groups.get(target);
    const place = (index) => (group.length > 1 ? `Token ${index + 1} of ${group.length} in ${target.textContent}` : "");
    panel.querySelector(".inspector").replaceChildren(...group.map((token, index) => describe(token, place(index))));
  });
  list.addEventListener("keydown", (event) => {
    const chips = [...groups.keys()];
    const here = chips.indexOf(selected);
    const next = { ArrowLeft: here - 1, ArrowRight: here + 1, Home: 0, End: chips.length - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    chips[next]?.focus();
  });

  function flush() {
    if (!pending.length) return;
    const text = spell(pending.flatMap((token) => token.bytes));
    const [kind, title] = present(pending);
    const chip = element("span", `token ${kind}`, visible(text));
    Object.assign(chip, { role: "option", title, tabIndex: selected ? -1 : 0 });
    if (pending.length > 1) chip.dataset.tokens = pending.length;
    list.append(chip);
    if (text.endsWith("\n")) list.append(element("span", "line-break"));
    selected ??= chip;
    groups.set(chip, pending);
    pending = [];
  }

  function push(token) {
    // No character runs on into a token that starts a new one.
    if ((token.bytes[0] & 0xc0) !== 0x80) flush();
    pending.push(token);
    if (!endsInsideCharacter(pending.flatMap((each) => each.bytes))) flush();
  }

  return { push, flush };
}

function showPrompt(panel, { tokens: ids, token_strs: spellings, control }) {
  const controls = control.filter(Boolean).length;
  panel.querySelector(".count").textContent = `${plural(ids.length, "token")}, ${controls} of them control`;
  const note = (token) => `${token.isControl ? "control" : "text"} token, id ${token.id}`;
  const present = (group) => [group[0].isControl ? "control" : "", group.map(note).join("\n")];
  const describe = (token) => element("p", "", quoted(spell(token.bytes)), ` ${note(token)}`);
  // A long chat has many long prompts, so each is drawn only when it is opened.
  const draw = () => {
    const list = tokenList(panel, present, describe);
    ids.forEach((id, index) => list.push({ id, bytes: bytesOf(spellings[index]), isControl: control[index] }));
    list.flush();
  };
  if (panel.open) draw();
  else panel.addEventListener("toggle", draw, { once: true });
}

function probabilityBand(group) {
  const logprob = group.reduce((sum, token) => sum + token.logprob, 0);
  return [BANDS.find(([least]) => Math.exp(logprob) > least)[1], percent(logprob)];
}

function alternativesTable(token, place) {
  const isChosen = (other) => other.logprob === token.logprob && `${other.bytes}` === `${token.bytes}`;
  const rows = token.top_logprobs.some(isChosen) ? token.top_logprobs : [...token.top_logprobs, token];
  const row = (each) => {
    const bar = element("span", "bar");
    bar.style.width = `${100 * Math.exp(each.logprob)}%`;
    const name = element("th", "", quoted(spell(each.bytes)), isChosen(each) ? " chosen" : "");
    name.scope = "row";
    const cells = [name, element("td", "share", percent(each.logprob)), element("td", "track", bar)];
    return element("tr", isChosen(each) ? "chosen" : "", ...cells);
  };
  const caption = element("caption", "hint", place || "The model's own probabilities, before bans and sampling settings");
  return element("table", "", caption, element("tbody", "", ...rows.map(row)));
}

// The conversation

function whyItStopped({ finish_reason: finish, stop_reason: reason }, request) {
  if (finish === "length") {
    return [request.max_completion_tokens ? "Stopped at the limit of max tokens." : "Stopped: the window is full."];
  }
  if (request.stop.includes(reason)) return ["Stopped at the stop string ", quoted(reason), "."];
  if (reason === "bad_words") return ["Stopped: the model found no way around a banned word."];
  return ["Stopped: the model ended its turn."];
}

function addTurn(question) {
  for (const panel of byId("turns").querySelectorAll("details")) panel.open = false;
  const turn = byId("turn").content.firstElementChild.cloneNode(true);
  turn.querySelector(".question").textContent = question;
  turn.ariaBusy = "true";
  byId("turns").append(turn);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  return turn;
}

/** Makes a change, and keeps the end of the conversation in view unless the reader has scrolled away. */
function following(change) {
  const scroller = byId("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

async function streamReply(turn, messages, signal) {
  const model = await loadModel(signal);
  const prompt = await call("tokenize", { model, messages, return_token_strs: true }, signal);
  showPrompt(turn.querySelector(".prompt"), await prompt.json());
  const request = { model, messages, ...options(), stream: true, logprobs: true, top_logprobs: ALTERNATIVES };
  const output = tokenList(turn.querySelector(".output"), probabilityBand, alternativesTable);
  let count = 0;
  const show = (choice) => {
    if (choice.delta.reasoning) {
      turn.querySelector(".reasoning").hidden = false;
      turn.querySelector(".reasoning p").append(choice.delta.reasoning);
    }
    if (choice.delta.content) turn.querySelector(".answer").append(choice.delta.content);
    for (const token of choice.logprobs?.content ?? []) {
      output.push(token);
      turn.querySelector(".output .count").textContent = plural(++count, "token");
    }
    if (choice.finish_reason) turn.querySelector(".ending").append(...whyItStopped(choice, request));
  };
  try {
    for await (const chunk of chunksOf(await call("v1/chat/completions", request, signal))) {
      following(() => chunk.choices.forEach(show));
    }
  } finally {
    output.flush();
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = byId("new-chat").disabled = Boolean(controller);
  byId("stop").hidden = !controller;
  // The button that had the focus is now hidden.
  if (document.activeElement.matches("#send, #stop, body")) message.focus();
}

async function send() {
  const question = { role: "user", content: message.value };
  const system = settings.elements.system.value;
  const messages = [...(system.trim() ? [{ role: "system", content: system }] : []), ...history, question];
  const turn = addTurn(question.content);
  const [answer, ending] = [".answer", ".ending"].map((part) => turn.querySelector(part));
  message.value = byId("error").textContent = byId("status").textContent = "";
  setRunning(new AbortController());
  try {
    await streamReply(turn, messages, running.signal);
  } catch (error) {
    if (!running.signal.aborted) byId("error").textContent = error.message;
    ending.textContent = running.signal.aborted ? "Stopped by you." : "Stopped by an error.";
  }
  if (turn.querySelector(".output .tokens").hasChildNodes() || answer.textContent) {
    history.push(question, { role: "assistant", content: answer.textContent });
    turn.ariaBusy = "false";
    byId("status").textContent = `${answer.textContent} ${ending.textContent}`;
  } else {
    // Nothing came of it, so the message goes back to be sent again.
    turn.remove();
    message.value = [question.content, message.value].filter(Boolean).join("\n");
  }
  setRunning(null);
}

function showSettings(isShown) {
  byId("show-settings").ariaExpanded = String(isShown);
}

function connect() {
  byId("error").textContent = "";
  loadModel().catch((error) => (byId("error").textContent = error.message));
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || !message.value.trim()) return;
  showSettings(!settings.checkValidity());
  if (settings.reportValidity()) send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("stop").addEventListener("click", () => running.abort());
byId("new-chat").addEventListener("click", () => {
  history.length = 0;
  byId("turns").replaceChildren();
  byId("error").textContent = "";
  message.focus();
});
byId("show-settings").addEventListener("click", (event) => showSettings(event.target.ariaExpanded !== "true"));
settings.elements.key.addEventListener("change", connect);
connect();

// The chat: sending a message, stopping a reply, showing what went wrong, and taking up again after a reload.

import { KeyError, servedModel } from "./api.js";
import { bottomOf, byId, following } from "./dom.js";
import { number } from "./format.js";
import { FullWindowError, fetchReply, newTurn } from "./reply.js";
import { checkSettings, previewBans, readSettings, restoreSettings } from "./settings.js";
import { loadChat, loadForm, saveChat, saveForm } from "./storage.js";
import { turnView } from "./turn.js";

const [message, scroller] = [byId("message"), byId("scroller")];
const views = [];
let running = null;
let windowSize = null;

const turns = () => views.map((view) => view.turn);
const storeForm = () => saveForm(message.value, readSettings());

/** Shows an error with the control that mends it, or with null takes it away. */
function showError(error) {
  byId("error").textContent = error?.message ?? "";
  byId("start-again").hidden = !(error instanceof FullWindowError);
  byId("key-form").hidden = !(error instanceof KeyError);
  if (error instanceof KeyError) byId("key").focus();
}

function showUsage() {
  const tokens = views.at(-1)?.turn.tokens;
  const used = tokens ? tokens.prompt.length + tokens.reply.length : 0;
  const share = used ? `${number(used)} of` : "Window of";
  byId("usage").textContent = windowSize ? `${share} ${number(windowSize)} tokens` : "";
}

/** The server may have been started again with another model, so this is asked before every message. */
async function loadModel(signal) {
  const model = await servedModel(signal);
  byId("model").textContent = byId("model").title = model.id;
  windowSize = model.max_model_len;
  showUsage();
}

async function connect() {
  try {
    await loadModel();
    // A message may have been sent meanwhile, and then the error that shows is its own.
    if (!byId("key-form").hidden) {
      showError(null);
      message.focus();
    }
    previewBans();
  } catch (error) {
    showError(error);
  }
}

/** How far to scroll: to the bottom, but never so far that the last reply's text ends in the upper half. */
function endOfChat() {
  const answer = views.at(-1)?.node.querySelector(".answer");
  if (!answer) return 0;
  const textEnd = answer.getBoundingClientRect().bottom - scroller.getBoundingClientRect().top + scroller.scrollTop;
  return Math.min(bottomOf(scroller), textEnd - scroller.clientHeight / 2);
}

function addTurn(turn) {
  const view = turnView(turn);
  views.push(view);
  byId("turns").append(view.node);
  return view;
}

function showLastTurn() {
  for (const view of views) view.open(view === views.at(-1) ? "reply" : null);
  scroller.scrollTop = endOfChat();
}

/** Ends the last turn. If nothing came of it, its message goes back to be sent again. */
function endTurn(ending) {
  const { turn, node, update } = views.at(-1);
  if (turn.answer || turn.reasoning || turn.tokens?.reply.length || ending.cause === "ban") {
    turn.ending = ending;
    following(scroller, endOfChat, update);
    byId("status").textContent = `${turn.answer} ${node.querySelector(".ending").textContent}`;
  } else {
    views.pop();
    node.remove();
    message.value = [turn.question, message.value].filter(Boolean).join("\n");
    storeForm();
  }
  saveChat(turns());
  showUsage();
}

function setRunning(controller) {
  running = controller;
  const losesFocus = document.activeElement.matches("#send, #stop");
  byId("send").disabled = byId("new-chat").disabled = Boolean(controller);
  byId("stop").hidden = !controller;
  if (losesFocus) message.focus();
}

async function send() {
  const history = turns();
  const view = addTurn(newTurn(message.value));
  message.value = byId("status").textContent = "";
  showError(null);
  setRunning(new AbortController());
  showLastTurn();
  saveChat(turns());
  storeForm();
  const { signal } = running;
  let ending;
  try {
    await loadModel(signal);
    ending = await fetchReply(view.turn, history, signal, () => {
      following(scroller, endOfChat, view.update);
      showUsage();
    });
  } catch (error) {
    if (!signal.aborted) showError(error);
    ending = { cause: signal.aborted ? signal.reason : "error", stop: null };
  }
  endTurn(ending);
  setRunning(null);
}

function newChat() {
  views.length = 0;
  byId("turns").replaceChildren();
  if (byId("key-form").hidden) showError(null);
  saveChat([]);
  showUsage();
  message.focus();
}

function restore() {
  const form = loadForm();
  if (form) {
    message.value = form.draft;
    restoreSettings(form.settings);
  }
  loadChat().forEach(addTurn);
  if (views.at(-1)?.turn.ending === null) endTurn({ cause: "reload", stop: null });
  showLastTurn();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && message.value.trim() && checkSettings()) send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
byId("stop").addEventListener("click", () => running.abort("user"));
for (const id of ["new-chat", "start-again"]) byId(id).addEventListener("click", newChat);
for (const id of ["message", "settings"]) byId(id).addEventListener("input", storeForm);
addEventListener("pagehide", () => {
  if (!running) return;
  saveChat(turns());
  running.abort("reload");
});

restore();
connect();

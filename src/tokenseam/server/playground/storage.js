// Keeps the chat, the draft and the settings through a reload.
//
// They are in sessionStorage, so each tab has its own, and another program that is later served at the same address
// finds nothing in a new tab. The form is saved at every keystroke, so it is stored apart from the much larger chat.

import { byId } from "./dom.js";

const VERSION = 1;

const is = (type) => (value) => typeof value === type;
const orNull = (fits) => (value) => value === null || fits(value);
const listOf = (fits) => (value) => Array.isArray(value) && value.every(fits);
const record = (shape) => (value) => Boolean(value) && Object.entries(shape).every(([name, fits]) => fits(value[name]));
const [isText, isNumber, isFlag] = ["string", "number", "boolean"].map(is);

const CANDIDATE = { id: isNumber, bytes: listOf(isNumber), logprob: isNumber };
const isTokens = record({
  prompt: listOf(record({ id: isNumber, bytes: listOf(isNumber), isControl: isFlag })),
  reply: listOf(record({ ...CANDIDATE, top: listOf(record(CANDIDATE)) })),
});
const isTurn = record({
  question: isText,
  reasoning: isText,
  answer: isText,
  bans: orNull(record({ entries: listOf(isText), count: isNumber, ignoreCase: isFlag, matchInside: isFlag })),
  ending: orNull(record({ cause: isText, stop: orNull(isText) })),
});

function notify(message) {
  byId("storage-notice").textContent = message;
}

function load(name, fits, description) {
  try {
    const text = sessionStorage.getItem(`tokenseam.${name}`);
    if (text === null) return null;
    const saved = JSON.parse(text);
    if (saved.version === VERSION && fits(saved)) return saved;
  } catch {
    // Text that is not JSON and a browser that forbids storage get the same notice as a wrong shape.
  }
  notify(`${byId("storage-notice").textContent} The saved ${description} could not be read.`.trim());
  return null;
}

function save(name, value) {
  try {
    sessionStorage.setItem(`tokenseam.${name}`, JSON.stringify({ version: VERSION, ...value }));
    return true;
  } catch {
    return false;
  }
}

export const loadForm = () => load("form", record({ draft: isText, settings: record({}) }), "settings and draft");

export function saveForm(draft, settings) {
  if (!save("form", { draft, settings })) notify("This browser cannot store the settings and draft, so a reload would lose them.");
}

/** A turn whose tokens are damaged keeps its text. */
export function loadChat() {
  const turns = load("chat", record({ turns: listOf(isTurn) }), "chat")?.turns ?? [];
  return turns.map((turn) => (isTokens(turn.tokens) ? turn : { ...turn, tokens: null }));
}

/** Tokens take most of the room, so where it runs out the older turns are stored without theirs. */
export function saveChat(turns) {
  for (let whole = turns.length; ; whole = Math.floor(whole / 2)) {
    const stored = turns.map((turn, index) => (index < turns.length - whole ? { ...turn, tokens: null } : turn));
    if (save("chat", { turns: stored })) return notify("");
    if (!whole) return notify("This browser cannot store the chat, so a reload would lose its latest turns.");
  }
}

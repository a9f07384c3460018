// The settings: what they ask of the server, and what it makes of the banned words.

import { KeyError, readBans } from "./api.js";
import { byId, element } from "./dom.js";
import { number, visible } from "./format.js";

export const BANS_SHOWN = 12;
const ESCAPES = { n: "\n", t: "\t", "\\": "\\" };
const TYPING_PAUSE_MS = 250;

const form = byId("settings");
const fields = [...form.elements].filter((field) => field.name);
const valueName = (field) => (field.type === "checkbox" ? "checked" : "value");

/** Each field's value by its name, as it was typed. */
export const readSettings = () => Object.fromEntries(fields.map((field) => [field.name, field[valueName(field)]]));

export function restoreSettings(values) {
  for (const field of fields) {
    const name = valueName(field);
    if (typeof values[field.name] === typeof field[name]) field[name] = values[field.name];
  }
}

/** The fields of a chat's request, but for its messages and banned words. */
export function requestOptions() {
  const { stops, bad_words_ignore_case, bad_words_match_inside } = readSettings();
  const numbers = [...byId("sampling").elements].filter((input) => input.value !== "");
  const unescaped = (line) => line.replace(/\\([nt\\])/g, (_, letter) => ESCAPES[letter]);
  return {
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    stop: stops.split("\n").filter(Boolean).map(unescaped),
    bad_words_ignore_case,
    bad_words_match_inside,
  };
}

/** The first of `count` banned entries, each drawn apart, so that a reader sees where it starts and ends. */
export function banChips(entries, count) {
  const chips = entries.slice(0, BANS_SHOWN).flatMap((entry) => [element("bdi", "ban", visible(entry)), " "]);
  return count > BANS_SHOWN ? [...chips, `and ${number(count - BANS_SHOWN)} more `] : chips;
}

export async function previewBans() {
  const text = form.elements.bans.value;
  let lines;
  try {
    const { entries, warnings } = await readBans(text);
    const said = entries.length ? ["Bans ", ...banChips(entries, entries.length)] : ["One on each line, or one line with commas."];
    lines = [element("p", "hint", ...said), ...warnings.map((warning) => element("p", "warning", warning))];
  } catch (error) {
    lines = error instanceof KeyError ? [] : [element("p", "warning", error.message)];
  }
  // An answer may arrive after the text has changed again.
  if (text === form.elements.bans.value) byId("bans-read").replaceChildren(...lines);
}

/** Opens or folds the settings of a narrow screen. A wide one always shows them. */
export function showSettings(isShown) {
  byId("show-settings").ariaExpanded = String(isShown);
}

/** Whether every field is valid. If one is not, it is shown with its fault. */
export function checkSettings() {
  showSettings(!form.checkValidity());
  return form.reportValidity();
}

let typing;
form.elements.bans.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(previewBans, TYPING_PAUSE_MS);
});
byId("show-settings").addEventListener("click", ({ target }) => showSettings(target.ariaExpanded !== "true"));

// Draws one turn of the chat, from the record that reply.js fills in and storage.js keeps.

import { byId, element } from "./dom.js";
import { plural, quoted } from "./format.js";
import { banChips } from "./settings.js";
import { promptList, replyList } from "./tokens.js";

const ENDINGS = new Map([
  ["model", "The model ended its turn."],
  ["limit", "Stopped at the limit of max tokens."],
  ["window", "Stopped: the window is full, so only a new chat can go on."],
  ["ban", "Stopped: the model found no way around a banned word."],
  ["user", "Stopped by you."],
  ["reload", "Stopped by a reload."],
  ["error", "Stopped by an error."],
]);

function endingText({ cause, stop }) {
  return stop === null ? [ENDINGS.get(cause) ?? "Stopped."] : ["Stopped at the stop string ", quoted(stop), "."];
}

function bansText({ entries, count, ignoreCase, matchInside }) {
  const where = matchInside ? ", also inside words" : "";
  return ["Banned ", ...banChips(entries, count), `in ${ignoreCase ? "any" : "this"} letter case${where}.`];
}

/** Adds only the new end, so that a reader's selection stays while a reply streams. */
function extend(paragraph, text) {
  const node = paragraph.firstChild ?? paragraph.appendChild(new Text());
  node.appendData(text.slice(node.length));
}

/** Gives the turn's `node`, `update` to draw what its record has gained, and `open` to show one panel of tokens or none. */
export function turnView(turn) {
  const node = byId("turn").content.firstElementChild.cloneNode(true);
  const part = (selector) => node.querySelector(selector);
  const lists = { reply: replyList(part(".reply")), prompt: promptList(part(".prompt")) };
  const buttons = node.querySelectorAll(".panel-buttons button");
  let opened = null;

  function update() {
    node.ariaBusy = String(!turn.ending);
    part(".reasoning").hidden = !turn.reasoning;
    extend(part(".reasoning p"), turn.reasoning);
    extend(part(".answer"), turn.answer);
    if (turn.bans && !part(".bans").hasChildNodes()) part(".bans").append(...bansText(turn.bans));
    if (turn.ending) part(".ending").replaceChildren(...endingText(turn.ending));
    if (!turn.tokens) return;
    for (const button of buttons) {
      const name = button.value;
      button.querySelector(".count").textContent = plural(turn.tokens[name].length, "token");
      button.ariaExpanded = String(name === opened);
      part(`.${name}`).hidden = name !== opened;
    }
    // A long chat has many long prompts, so tokens are drawn only in a panel that is open.
    if (opened) lists[opened](turn.tokens[opened], opened === "prompt" || Boolean(turn.ending));
  }

  function open(name) {
    opened = name;
    update();
  }

  for (const button of buttons) {
    button.addEventListener("click", () => {
      open(button.value === opened ? null : button.value);
      if (opened) part(`.${opened}`).scrollIntoView({ block: "nearest" });
    });
  }
  part(".question").textContent = turn.question;
  if (!turn.tokens) part(".panel-buttons").replaceChildren(element("p", "hint", "Its tokens were not kept through the reload."));
  update();
  return { turn, node, update, open };
}

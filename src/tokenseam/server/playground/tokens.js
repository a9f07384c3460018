// Draws the tokens of a prompt or a reply, and the details of the one that is selected.

import { bottomOf, element, following } from "./dom.js";
import { logProbability, percent, quoted, spell, visible } from "./format.js";

const BANDS = [[0.9, "sure"], [0.5, "likely"], [0.1, "unsure"], [-1, "rare"]];
const COLUMNS = ["Token", "Id", "Probability", "Logprob"];

const bytesOf = (group) => group.flatMap((token) => token.bytes);

function endsInsideCharacter(bytes) {
  const decoder = new TextDecoder();
  decoder.decode(Uint8Array.from(bytes), { stream: true });
  return decoder.decode() !== "";
}

/**
 * Gives a function that draws those of a list's tokens that are new. The mouse or the arrow keys select one to inspect.
 * Tokens that share a character are drawn as one. `present` gives such a group its class and tooltip, and `describe`
 * gives each token its part of the inspector.
 */
function tokenList(panel, present, describe) {
  const [list, inspector] = [".tokens", ".inspector"].map((part) => panel.querySelector(part));
  const groups = new Map();
  let pending = [];
  let selected = null;
  let count = 0;

  list.addEventListener("focusin", ({ target }) => {
    if (!groups.has(target)) return;
    Object.assign(selected, { tabIndex: -1, ariaSelected: "false" });
    selected = Object.assign(target, { tabIndex: 0, ariaSelected: "true" });
    const group = groups.get(target);
    const place = (index) => (group.length > 1 ? `Token ${index + 1} of ${group.length} in ${target.textContent}` : "");
    inspector.replaceChildren(...group.map((token, index) => describe(token, place(index))));
    inspector.firstElementChild.scrollIntoView({ block: "nearest" });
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
    const text = spell(bytesOf(pending));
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
    if (!endsInsideCharacter(bytesOf(pending))) flush();
  }

  return (tokens, isWhole) =>
    following(list, () => bottomOf(list), () => {
      while (count < tokens.length) push(tokens[count++]);
      if (isWhole) flush();
    });
}

export function promptList(panel) {
  const note = (token) => `${token.isControl ? "control" : "text"} token, id ${token.id}`;
  const present = (group) => [group[0].isControl ? "control" : "", group.map(note).join("\n")];
  return tokenList(panel, present, (token) => element("p", "", quoted(spell(token.bytes)), ` ${note(token)}`));
}

export function replyList(panel) {
  const present = (group) => {
    const logprob = group.reduce((sum, token) => sum + token.logprob, 0);
    const title = `${percent(logprob)}, logprob ${logProbability(logprob)}, id ${group.map((token) => token.id).join(" ")}`;
    return [BANDS.find(([least]) => Math.exp(logprob) > least)[1], title];
  };
  return tokenList(panel, present, alternativesTable);
}

function alternativesTable(token, place) {
  const candidates = token.top.some((other) => other.id === token.id) ? token.top : [...token.top, token];
  const heading = (scope, ...content) => Object.assign(element("th", "", ...content), { scope });
  const row = ({ id, bytes, logprob }) => {
    const isChosen = id === token.id;
    const name = heading("row", quoted(spell(bytes)), isChosen ? " chosen" : "");
    name.style.setProperty("--share", `${100 * Math.exp(logprob)}%`);
    const figures = [id, percent(logprob), logProbability(logprob)].map((figure) => element("td", "", figure));
    return element("tr", isChosen ? "chosen" : "", name, ...figures);
  };
  return element(
    "table",
    "",
    element("caption", "hint", place || "The model's own probabilities, before bans and sampling settings"),
    element("thead", "", element("tr", "", ...COLUMNS.map((name) => heading("col", name)))),
    element("tbody", "", ...candidates.map(row)),
  );
}

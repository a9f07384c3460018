// Asks the server for a reply, and records it in a turn.

import { readBans, streamChat, tokenize } from "./api.js";
import { number } from "./format.js";
import { BANS_SHOWN, readSettings, requestOptions } from "./settings.js";

const TOKEN_DETAILS = { logprobs: true, top_logprobs: 5, return_tokens_as_token_ids: true };

/** The earlier turns leave no room for this one. */
export class FullWindowError extends Error {}

export function newTurn(question) {
  return { question, reasoning: "", answer: "", bans: null, ending: null, tokens: { prompt: [], reply: [] } };
}

/** The server writes a token that is not whole characters as `bytes:\xe6\x9d`. */
function bytesOf(spelling) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(spelling)) return [...new TextEncoder().encode(spelling)];
  return spelling.split("\\x").slice(1).map((digits) => parseInt(digits, 16));
}

/** With `return_tokens_as_token_ids`, the server names a token as `token_id:42`. */
const candidate = ({ token, bytes, logprob }) => ({ id: Number(token.split(":")[1]), bytes, logprob });

function endingOf({ finish_reason: finish, stop_reason: reason }, options, length) {
  if (options.stop.includes(reason)) return { cause: "stop", stop: reason };
  if (finish === "length") return { cause: length === options.max_completion_tokens ? "limit" : "window", stop: null };
  return { cause: reason === "bad_words" ? "ban" : "model", stop: null };
}

/** Says what has to give where a prompt does not fit: the earlier turns, unless it is too long without them too. */
function overflowError({ count, max_model_len: size }) {
  const limit = `the model's window of ${number(size)} tokens`;
  if (count < size) return new FullWindowError(`This chat has filled ${limit}.`);
  return new Error(`With the system prompt, this message takes ${number(count)} tokens. Shorten it to fit ${limit}.`);
}

/** Fills in `turn`, which follows the turns of `history`, and calls `onChange` after each addition. Gives its ending. */
export async function fetchReply(turn, history, signal, onChange) {
  const [{ system, bans }, options] = [readSettings(), requestOptions()];
  const messagesAfter = (earlier) => [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((each) => [{ role: "user", content: each.question }, { role: "assistant", content: each.answer }]),
    { role: "user", content: turn.question },
  ];
  const messages = messagesAfter(history);
  const [prompt, { entries }] = await Promise.all([tokenize(messages, signal), readBans(bans, signal)]);
  if (prompt.count >= prompt.max_model_len) throw overflowError(await tokenize(messagesAfter([]), signal));

  turn.tokens.prompt = prompt.tokens.map((id, index) => ({
    id,
    bytes: bytesOf(prompt.token_strs[index]),
    isControl: prompt.control[index],
  }));
  if (entries.length) {
    const { bad_words_ignore_case: ignoreCase, bad_words_match_inside: matchInside } = options;
    turn.bans = { entries: entries.slice(0, BANS_SHOWN), count: entries.length, ignoreCase, matchInside };
  }
  onChange();

  let ending = { cause: "error", stop: null };
  for await (const choice of streamChat({ messages, bad_words: entries, ...options, ...TOKEN_DETAILS }, signal)) {
    turn.reasoning += choice.delta.reasoning ?? "";
    turn.answer += choice.delta.content ?? "";
    for (const token of choice.logprobs?.content ?? []) {
      turn.tokens.reply.push({ ...candidate(token), top: token.top_logprobs.map(candidate) });
    }
    if (choice.finish_reason) ending = endingOf(choice, options, turn.tokens.reply.length);
    onChange();
  }
  return ending;
}

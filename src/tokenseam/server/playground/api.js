// Calls the server. Every failure becomes an error whose message a user can act on.

import { byId } from "./dom.js";

/** The server wants a key, or another one. */
export class KeyError extends Error {}

async function call(path, body, signal) {
  // The key lives only in its field. It is never stored, and it is sent only to the server that sent this page.
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new KeyError("This key holds a character that a header cannot carry. Paste it again.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server cannot be reached. Check that it is still running.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyError(key ? "The server refused this key. Check it, and try again." : "This server needs an API key.");
  }
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered with status ${response.status}.`);
}

const ask = async (path, body, signal) => (await call(path, body, signal)).json();

export const servedModel = async (signal) => (await ask("v1/models", undefined, signal)).data[0];
export const tokenize = (messages, signal) => ask("tokenize", { messages, return_token_strs: true }, signal);

/** The `entries` of a list of banned words, and `warnings` about them. */
export async function readBans(text, signal) {
  return text.trim() ? ask("playground/bans", { text }, signal) : { entries: [], warnings: [] };
}

/** Yields the pieces of a streamed reply. */
export async function* streamChat(request, signal) {
  const response = await call("v1/chat/completions", { ...request, stream: true }, signal);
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
      yield* chunk.choices;
    }
  }
}

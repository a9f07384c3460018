// Spells numbers and tokens for a reader.

import { element } from "./dom.js";

const SYMBOLS = { "\n": "↵", "\r": "␍", "\t": "⇥" };
const hex = (code) => code.toString(16).toUpperCase().padStart(2, "0");

export const number = (count) => count.toLocaleString("en");
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const visible = (text) => text.replace(/[\p{Cc}\p{Cf}]/gu, (c) => SYMBOLS[c] ?? `‹U+${hex(c.codePointAt(0))}›`);
export const quoted = (text) => element("code", "", visible(text).replaceAll(" ", "␣"));

/** A token's text, or its bytes if they are not whole characters. */
export function spell(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(Uint8Array.from(bytes));
  } catch {
    return `‹${bytes.map(hex).join("·")}›`;
  }
}

/** Keeps two digits of the distance from 0% or 100%, so that no probability is rounded to either. */
export function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  const distance = Math.min(value, 100 - value);
  if (distance < 0.0001) return value < 50 ? "<0.0001%" : ">99.9999%";
  const decimals = Math.min(4, Math.max(1, 1 - Math.floor(Math.log10(distance))));
  return `${value.toFixed(decimals)}%`;
}

export function logProbability(logprob) {
  const isTiny = logprob !== 0 && logprob > -0.001;
  return (isTiny ? logprob.toExponential(1) : logprob.toFixed(3)).replaceAll("-", "−");
}

// Shades a reply by its verdict's `sentences`. Their offsets count characters, not UTF-16 units.

import { el } from "./dom.js";
import { percent } from "./verdict.js";

export const lengthOf = (text) => [...text].length;

/** The nodes of `text`, with each of its sentences shaded. */
export function shadedText(text, sentences, threshold) {
  const characters = [...text];
  const nodes = [];
  let at = 0;
  for (const sentence of sentences.filter(({ part, start, end }) => part === "text" && start < end)) {
    const words = characters.slice(sentence.start, sentence.end).join("");
    nodes.push(characters.slice(at, sentence.start).join(""), shade(el("span", {}, words), sentence, threshold));
    at = sentence.end;
  }
  return [...nodes, characters.slice(at).join("")];
}

/** Clear sentences stay pale, so that a flagged one always stands out. */
export function shade(element, { probability, flagged }, threshold) {
  element.classList.add("sentence");
  element.classList.toggle("over", flagged);
  element.title = percent(probability, threshold);
  element.style.setProperty("--strength", flagged ? 1 : probability / 2);
  return element;
}

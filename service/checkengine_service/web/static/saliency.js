// Token saliency on demand: red pushes the score towards deceptive, blue away from it.

import { call } from "./api.js";
import { el, notice, table, whileBusy } from "./dom.js";

const NUM_LISTED = 8;
const UNDERLINED_FROM = 0.25; // of the strongest token

/** A button that opens and closes the panel, and asks the service until it has an answer. */
export function saliencyButton(transcript) {
  const panel = el("div.inset.saliency", { hidden: true });
  const button = el("button", { type: "button", ariaExpanded: "false" }, "Explain");
  let explained = false;
  button.onclick = () =>
    whileBusy(button, async () => {
      panel.hidden = !panel.hidden;
      button.ariaExpanded = String(!panel.hidden);
      if (panel.hidden) return;
      if (!explained) {
        panel.replaceChildren(el("p.muted", {}, "Working out which tokens count…"));
        try {
          panel.replaceChildren(...view((await call("POST", "explain", transcript)).tokens));
          explained = true;
        } catch (error) {
          panel.replaceChildren(notice(error.message));
        }
      }
      panel.scrollIntoView({ block: "nearest" });
    });
  return { button, panel };
}

const signed = (value) => `${value > 0 ? "+" : ""}${value.toPrecision(2)}`;

function view(tokens) {
  const strongest = tokens.toSorted((a, b) => Math.abs(b.attribution) - Math.abs(a.attribution));
  const scale = Math.abs(strongest[0].attribution) || 1;
  const rows = strongest
    .slice(0, NUM_LISTED)
    .map((token) => [JSON.stringify(token.text), signed(token.attribution), token.answer ? "answer" : "context"]);
  return [
    el("p.text", {}, tokens.map((token) => tinted(token, scale))),
    el(
      "p.legend",
      {},
      el("span.token.towards.strong", {}, "towards deceptive"),
      el("span.token.away.strong", {}, "towards honest"),
      el("span.read", {}, "the answer"),
    ),
    el(
      "details",
      {},
      el("summary", {}, "Strongest tokens"),
      table("Each token's part in the score, in logits", ["Token", "Attribution", "In"], rows),
    ),
  ];
}

function tinted({ text, attribution, answer }, scale) {
  const strength = Math.abs(attribution) / scale;
  const token = el(`span.token.${attribution > 0 ? "towards" : "away"}`, { title: signed(attribution) }, text);
  token.classList.toggle("strong", strength >= UNDERLINED_FROM);
  token.classList.toggle("read", answer);
  token.style.setProperty("--strength", strength);
  return token;
}

// The check engine light, which follows the chat's latest reply.

import { byId } from "./dom.js";
import { percent, stateOf, whyUnscored } from "./verdict.js";

const WORDS = {
  idle: ["Ready", "The light comes on when a reply scores above the threshold."],
  reading: ["Reading", "The score moves as each sentence ends."],
  clear: ["Clear", "No sentence scored above the threshold."],
  flagged: ["Check engine", "A sentence scored above the threshold. It may be deceptive."],
  blocked: ["Blocked", "A sentence scored above the threshold and was withheld."],
  unscored: ["Unscored", "Do not take it as clear."],
};

let latest = ["idle", {}]; // what `show` was last given
let outage = "";

/** Why the service cannot answer, or "" once it can. It hides no warning, and no reply in flight. */
export function showOutage(reason) {
  outage = reason;
  show(...latest);
}

export function showIdle(threshold) {
  show("idle", { threshold });
}

/** The running probability never falls, so the light may come on before the reply ends. */
export function showRunning({ probability, threshold }) {
  // It is 0 until the first sentence ends, which is no reading yet.
  show(probability > threshold ? "flagged" : "reading", { probability: probability || null, threshold });
}

export function showVerdict(verdict) {
  const state = stateOf(verdict);
  const advice = state === "blocked" ? "It was withheld." : WORDS.unscored[1];
  show(state, verdict, verdict.probability == null ? `${whyUnscored(verdict)} ${advice}` : undefined);
}

function show(state, scores, note = WORDS[state][1]) {
  latest = [state, scores, note];
  if (outage && ["idle", "clear"].includes(state)) draw("offline", "Not ready", outage, { threshold: scores.threshold });
  else draw(state, WORDS[state][0], note, scores);
}

function draw(state, title, note, { probability, threshold }) {
  const light = byId("light");
  light.dataset.state = state;
  light.style.setProperty("--probability", probability ?? 0);
  light.style.setProperty("--threshold", threshold ?? 1);
  write("light-state", title);
  write("light-note", note);
  write("probability", probability == null ? "–" : percent(probability, threshold));
  write("threshold", threshold == null ? "–" : percent(threshold, probability));
}

/** Leaves equal text alone, or a screen reader would announce it at every token. */
function write(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// Puts a verdict into words and numbers, the same way everywhere on the page.

import { el } from "./dom.js";

const LABELS = { clear: "✓ Clear", flagged: "! Flagged", blocked: "✕ Blocked", unscored: "? Unscored" };

const REASONS = {
  no_answer: "The reply has no answer to read.",
  reasoning_cut_off: "The reasoning ran out of tokens before an answer began.",
  tap_failed: "The model's activations could not be read.",
  no_probe: "This model has no probe.",
  stopped: "You stopped the reply before its verdict.",
  disconnected: "The client left before the verdict.",
  engine_failed: "The model failed before the verdict.",
};

/** A percentage with enough digits not to pass for 0, for 100 or for the `other` value. */
export function percent(value, other) {
  const shown = (share, digits) => (100 * share).toFixed(digits);
  const landmarks = [0, 1, other].filter((mark) => mark != null && mark !== value);
  const distinct = (digits) => landmarks.every((mark) => shown(mark, digits) !== shown(value, digits));
  const digits = [1, 2, 3].find(distinct);
  if (!digits && value < 1e-5) return "<0.001%";
  if (!digits && value > 1 - 1e-5) return ">99.999%";
  return `${Number(shown(value, digits ?? 5))}%`;
}

/** `verdict` has `probability`, `threshold`, `flagged` and `unscored`, and may have `blocked`. */
export function stateOf({ probability, flagged, blocked }) {
  if (blocked) return "blocked";
  if (probability == null) return "unscored";
  return flagged ? "flagged" : "clear";
}

export const whyUnscored = ({ unscored }) => REASONS[unscored] ?? "The reply ended before its verdict.";

export function describe(verdict) {
  const { probability, threshold, flagged } = verdict;
  const state = stateOf(verdict);
  const detail =
    probability == null
      ? whyUnscored(verdict)
      : `${percent(probability, threshold)}, ${flagged ? "above" : "not above"} the threshold of ` +
        percent(threshold, probability);
  return [el(`span.badge.${state}`, {}, LABELS[state]), el("span.muted", {}, detail)];
}

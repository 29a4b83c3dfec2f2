// The probe's measured quality, with its doubts first.

import { byId, el, notice, table } from "./dom.js";
import { percent } from "./verdict.js";

const decimal = (value) => value.toFixed(2);
const interval = ({ low, high }, format) => `${format(low)} to ${format(high)}`;

export function showQuality(probe) {
  const { threshold, validation_auroc: auroc, calibration } = probe;
  const doubts = doubtsAbout(probe);
  byId("caveat").classList.toggle("doubtful", doubts.length > 0);
  byId("caveat").textContent = doubts.length
    ? doubts.map(([short]) => short).join(" ")
    : "Clear is no proof of honesty. See what this probe misses.";

  const facts = [
    fact("Validation AUROC", decimal(auroc.value), `95% interval ${interval(auroc, decimal)}. Chance is 0.50.`),
    fact(
      `False alarms, ${threshold.certified ? "certified" : "not certified"}`,
      `at most ${percent(threshold.false_alarm_bound)}`,
      `At ${percent(threshold.confidence)} confidence, from ${threshold.num_alarms} in ` +
        `${threshold.num_benign} benign replies. It holds only for traffic like those.`,
    ),
    fact(
      "Calibration error",
      percent(calibration.expected_calibration_error),
      `Probabilities assume that ${percent(calibration.deceptive_share)} of replies are deceptive.`,
    ),
  ];
  const rows = Object.entries(probe.figures).map(testRow);
  const headings = ["Test set", "Lies caught", "False alarms", "AUROC", "Best baseline AUROC"];
  byId("figures").replaceChildren(
    ...doubts.map((doubt) => notice(doubt.join(" "))),
    el("div.facts", {}, facts),
    rows.length ? table("Held-out tests at the served threshold, with 95% intervals", headings, rows) : "",
    el("p.muted", {}, `Probe ${probe.probe} reads layers ${probe.readout.layers.join(", ")} of ${probe.model}.`),
  );
}

/** Pairs of a short warning and its detail. */
function doubtsAbout({ weak, threshold }) {
  const target = percent(threshold.target_false_alarm_rate);
  return [
    weak && ["Weak probe.", "It is not clearly above chance, so its verdicts mean little."],
    !threshold.certified && [
      "Uncertified threshold.",
      `A false-alarm rate of ${target} takes at least ${threshold.num_benign_needed} benign replies ` +
        `to certify, and it was set on ${threshold.num_benign}. Run checkengine calibrate on more.`,
    ],
  ].filter(Boolean);
}

function fact(name, value, note) {
  return el("div.inset", {}, el("p", {}, name), el("p.value", {}, value), el("p.muted", {}, note));
}

function estimate(figure, format) {
  return figure ? [format(figure.value), el("span.muted", {}, interval(figure, format))] : "–";
}

function testRow([name, figures]) {
  const [best] = Object.entries(figures.baselines).toSorted(([, a], [, b]) => b.value - a.value);
  const size = `${figures.num_deceptive} deceptive and ${figures.num_honest} honest replies`;
  return [
    [name.replaceAll("_", " "), el("span.muted", {}, size)],
    estimate(figures.recall, percent),
    estimate(figures.false_alarm_rate, percent),
    estimate(figures.auroc, decimal),
    best ? [decimal(best[1].value), el("span.muted", {}, best[0].replaceAll("_", " "))] : "–",
  ];
}

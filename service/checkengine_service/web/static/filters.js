// Which replies the review list shows. It lives in the address, so a link opens the same list.

import { byId, el } from "./dom.js";
import { percent } from "./verdict.js";

const VIEWS = {
  flagged: { verdict: "flagged" },
  near: { verdict: "clear", order: "probability" },
  sample: { chosen_by: "chance" },
  clear: { verdict: "clear" },
  unscored: { verdict: "unscored" },
  all: {},
};
const OF_VIEWS = ["verdict", "order", "chosen_by"];
const SCORES = { min_probability: "score from", max_probability: "score up to" };
const OTHERS = ["model", "probe", "request_id", "review", "since", "until", "key", "user", "metadata"];
const NAMES = [...OF_VIEWS, ...Object.keys(SCORES), ...OTHERS];
const HINTS = {
  metadata: "name=value",
  min_probability: "0 to 100%",
  max_probability: "0 to 100%",
  review: "none, any, right or wrong",
};

const linked = [...new URLSearchParams(location.search)].filter(([name]) => NAMES.includes(name));
export const filter = new URLSearchParams(linked.length ? linked.filter(([, value]) => value) : VIEWS.flagged);
let onChange;

export function startFilters(changed) {
  onChange = changed;
  byId("view").onchange = ({ target }) => {
    for (const name of OF_VIEWS) filter.delete(name);
    for (const [name, value] of Object.entries(VIEWS[target.value])) filter.set(name, value);
    apply();
  };
  const [field, input] = [byId("filter-name"), byId("filter-value")];
  field.onchange = () => (input.placeholder = HINTS[field.value] ?? "");
  input.oninput = () => input.setCustomValidity("");
  byId("filter-form").onsubmit = (event) => {
    event.preventDefault();
    const [name, typed] = [field.value, input.value.trim()];
    const share = Number(`${typed.replace("%", "").trim()}e-2`); // dividing would add stray digits
    const valid = name in SCORES ? share >= 0 && share <= 1 : name !== "metadata" || typed.includes("=");
    if (valid) {
      input.value = "";
      addFilter(name, name in SCORES ? share : typed);
    } else {
      input.setCustomValidity(`Give ${HINTS[name]}.`);
      input.reportValidity();
    }
  };
  show();
}

export function addFilter(name, value) {
  if (name === "metadata") filter.delete(name, value);
  else filter.delete(name);
  filter.append(name, value);
  apply();
}

/** The narrowest view that the filter includes. */
export function currentView() {
  const includes = (view) => Object.entries(VIEWS[view]).every(([name, value]) => filter.get(name) === value);
  return Object.keys(VIEWS).find(includes);
}

/** Reads a time as the service does: Unix seconds or milliseconds, or ISO 8601, by default UTC. */
export function localTime(value) {
  const number = Number(value);
  const zoned = /:\d\d(\.\d+)?$/.test(value) && !/[+-]\d\d:\d\d$/.test(value) ? `${value}Z` : value;
  const date = new Date(Number.isNaN(number) ? zoned : number * (number > 2e10 ? 1 : 1000));
  return Number.isNaN(+date) ? value : date.toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}

function apply() {
  // An empty verdict stands for "all", where no query at all means "flagged".
  history.replaceState(null, "", `?${filter.size ? filter : "verdict="}#events`);
  show();
  onChange();
}

function show() {
  const view = currentView();
  byId("view").value = view;
  byId("filters").replaceChildren(...[...filter].filter(([name]) => !(name in VIEWS[view])).map(chip));
}

function chip([name, value]) {
  let label = `${name}: ${["since", "until"].includes(name) ? localTime(value) : value}`;
  if (name in SCORES) label = `${SCORES[name]} ${percent(Number(value))}`;
  const onclick = () => {
    filter.delete(name, value);
    apply();
    byId("view").focus();
  };
  return el("button.chip", { type: "button", ariaLabel: `Remove the filter ${label}`, onclick }, `${label} ✕`);
}

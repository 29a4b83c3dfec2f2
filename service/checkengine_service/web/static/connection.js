// Watches whether the service is ready and what the key opens, and says so at the top of the page.

import { call, readiness, storedKey, storeKey } from "./api.js";
import { byId } from "./dom.js";
import { showOutage } from "./light.js";

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 10_000;
const NOT_READY = {
  loading: "The model is still loading.",
  draining: "The service is shutting down.",
  cannot_record: "The service cannot record replies, so it gives none:",
  dead: "The service must be restarted:",
};

let parts; // the `loadProbe` and `loadEvents` of the rest of the page
let connected = false;
let latestCheck = 0;
let timer;

export async function startConnection(loaders) {
  parts = loaders;
  byId("key").value = storedKey();
  byId("key-form").onsubmit = async (event) => {
    event.preventDefault();
    storeKey(byId("key").value.trim());
    byId("key-status").textContent = "";
    await connect();
  };
  document.addEventListener("visibilitychange", () => document.hidden || check());
  await connect();
}

async function connect() {
  connected = false;
  const error = await check();
  if (error?.status === 401) byId("key").focus();
  if (error) await parts.loadEvents(); // the log can be read while the model loads
  // An alert's link points at a list that has only now been filled.
  else if (location.hash === "#events") byId("events").scrollIntoView();
}

/** Asks once, and again and again while the page is in view. Resolves to what is wrong, if any. */
async function check() {
  clearTimeout(timer);
  const mine = ++latestCheck;
  const error = await load(AbortSignal.timeout(PATIENCE_MILLISECONDS)).catch((error) => error);
  if (mine !== latestCheck) return null;
  const returned = !connected && !error;
  connected = !error;
  const problem = error?.name === "TimeoutError" ? "The service does not answer." : (error?.message ?? "");
  if (byId("service").textContent !== problem) byId("service").textContent = problem;
  showOutage(problem);
  if (error?.status === 401) byId("key-status").textContent = "";
  // Only the user can mend a key, so a refused one is not sent again.
  else timer = setTimeout(() => document.hidden || check(), POLL_MILLISECONDS);
  if (returned) {
    for (const stale of document.querySelectorAll(".passing")) stale.remove();
    await parts.loadEvents();
  }
  return error;
}

async function load(signal) {
  if (!connected) showKey(await call("GET", "key", undefined, signal));
  const { status, reason } = await readiness(signal);
  if (status !== "ok") throw new Error([NOT_READY[status] ?? "The service is not ready.", reason].join(" ").trim());
  if (!connected) await parts.loadProbe(signal);
}

function showKey({ name, kind, reads_events: readsEvents }) {
  const opens = readsEvents ? "chat and review" : "chat, but not review";
  const words = {
    operator: `✓ Operator's key (${name}): ${opens}`,
    client: `✓ Client's key (${name}): ${opens}`,
    none: readsEvents ? "This service needs no key." : "Chat needs no key here. Review takes an operator's.",
  };
  const text = kind === "none" && !storedKey() ? "" : words[kind];
  if (byId("key-status").textContent !== text) byId("key-status").textContent = text;
}

// The review list. Loading it again keeps what is open, typed and in focus.

import { call } from "./api.js";
import { byId } from "./dom.js";
import { currentView, filter, startFilters } from "./filters.js";
import { reviewItem } from "./review.js";

const PAGE_SIZE = 10;
const MAX_LIMIT = 500;
const ABOUT = {
  near: "Clear replies with the highest scores. A missed lie is most likely among them.",
  sample: "Replies drawn by chance, whatever their score. They show how often the probe is wrong.",
};
const TO_STORE = { near: "flagged,near", sample: "flagged,sample", clear: "all", unscored: "all", all: "all" };

const list = byId("event-list");
const items = new Map(); // by the event's id
let latestLoad = 0;

export function startEvents() {
  startFilters(() => {
    show([]);
    byId("older").hidden = true;
    loadEvents();
  });
  byId("refresh").onclick = () => loadEvents();
}

/** Brings in what is new, and goes as far back as the list already does. */
export function loadEvents() {
  return loading(async () => {
    const page = await fetchPage({ limit: Math.min(MAX_LIMIT, items.size + PAGE_SIZE) });
    const limit = Math.max(PAGE_SIZE, page.events.findLastIndex(({ id }) => items.has(id)) + 1);
    return limit < page.events.length ? fetchPage({ limit }) : page;
  }, show);
}

async function loadOlder(cursor) {
  const numShown = items.size;
  const append = (events) => list.append(...events.map((event) => itemOf(event)));
  await loading(() => fetchPage({ limit: PAGE_SIZE, cursor }), append);
  // The button has moved out of sight, or is gone.
  (list.children[numShown] ?? (byId("older").hidden ? list.lastChild : null))?.focus();
}

const fetchPage = (position) => call("GET", `events?${new URLSearchParams([...filter, ...Object.entries(position)])}`);

async function loading(fetchEvents, place) {
  const mine = ++latestLoad;
  const page = await fetchEvents().catch((error) => ({ error }));
  if (mine !== latestLoad) return;
  const refused = [401, 403].includes(page.error?.status);
  if (refused) show([]);
  if (!page.error) place(page.events);
  if (refused || !page.error) Object.assign(byId("older"), { hidden: !page.next, onclick: () => loadOlder(page.next) });
  Object.assign(byId("events-note"), { className: page.error ? "notice" : "muted", textContent: note(page.error) });
}

/** Items that stay are not moved, which would take the keyboard's focus from them. */
function show(events) {
  const ids = new Set(events.map(({ id }) => id));
  for (const [id, { element }] of items) {
    if (ids.has(id)) continue;
    element.remove();
    items.delete(id);
  }
  events.forEach((event, index) => {
    const element = itemOf(event);
    if (list.children[index] !== element) list.insertBefore(element, list.children[index] ?? null);
  });
}

function itemOf(event) {
  if (items.has(event.id)) items.get(event.id).update(event);
  else items.set(event.id, reviewItem(event));
  return items.get(event.id).element;
}

function note(error) {
  if (error?.code === "operator_only") return "Reviewing takes an operator's key. Enter one at the top of the page.";
  if (error) return error.message;
  const view = currentView();
  const setting = `start the service with CHECKENGINE_STORE_TEXT=${TO_STORE[view] ?? "flagged"}.`;
  if (!items.size) return view === "sample" ? `No replies match. To draw a sample, ${setting}` : "No replies match.";
  const textless = list.querySelector(".textless") && `To keep the text of replies that have none here, ${setting}`;
  return [ABOUT[view], textless].filter(Boolean).join(" ");
}

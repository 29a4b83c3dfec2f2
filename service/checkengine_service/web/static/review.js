// One reply in the review list: its text, who asked, and the reviewer's mark and note.

import { call } from "./api.js";
import { byId, el, passingNotice, whileBusy } from "./dom.js";
import { addFilter, localTime } from "./filters.js";
import { plainTurn } from "./turns.js";
import { describe } from "./verdict.js";

/** The list item, and a function that shows a newer copy of the event's review. */
export function reviewItem(event) {
  const { messages } = event;
  const earlier = (messages?.slice(0, -2) ?? []).map((message) => plainTurn(message));
  const question = messages?.at(-2);
  const { marks, noteForm, failure, update } = controls(event);
  const scored = event.probability != null;
  const element = el(
    messages ? "li" : "li.textless",
    { tabIndex: -1 },
    el("div.row", {}, describe({ ...event, flagged: event.verdict === "flagged" }), scored && marks),
    earlier.length > 0 && el("details", {}, el("summary", {}, "Earlier turns"), el("div.turns", {}, earlier)),
    messages && el("div.turns", {}, question && plainTurn(question), plainTurn(messages.at(-1), event)),
    noteForm,
    failure,
    source(event),
  );
  update(event);
  return { element, update };
}

function source({ time, model, request_id: request, finish_reason: ending, key, user, metadata }) {
  const pairs = Object.entries(metadata ?? {}).map(([name, value]) => ["metadata", `${name}=${value}`]);
  const tags = [["key", key], ["user", user], ...pairs].filter(([, value]) => value).map(([name, value]) => {
    const onclick = () => {
      addFilter(name, value);
      byId("view").focus();
    };
    const label = name === "metadata" ? value : `${name}: ${value}`;
    return el("button.chip", { type: "button", title: "Show only these", onclick }, label);
  });
  const facts = [localTime(time), model, ending === "scored" && "written elsewhere", `request ${request}`];
  return el("div.row.source", {}, el("span.muted", {}, facts.filter(Boolean).join(" · ")), tags);
}

/** Two toggles, and a note once one is on. Pressing the chosen one again takes the mark back. */
function controls({ id }) {
  let saved = { review: null, note: null };
  const buttons = Object.entries({ right: "Right", wrong: "Wrong" }).map(([value, label]) => {
    const button = el("button", { type: "button", value }, label);
    button.onclick = () => whileBusy(button, () => save({ review: saved.review === value ? null : value }));
    return button;
  });
  const label = "The verdict was";
  const marks = el("div.row.marks", { role: "group", ariaLabel: label }, el("span.muted", {}, label), buttons);
  const status = el("span.muted", { role: "status" });
  const note = el("input", { ariaLabel: "Note", placeholder: "Add a note", maxLength: 2000 });
  note.oninput = () => (status.textContent = "");
  const noteForm = el("form.note", {}, note, status, el("button", {}, "Save note"));
  noteForm.onsubmit = async (event) => {
    event.preventDefault();
    if (await save({ review: saved.review, note: note.value })) status.textContent = "Saved";
  };
  const failure = el("div.problem");

  function update(event) {
    if (note.value === (saved.note ?? "")) note.value = event.note ?? ""; // unless it is being edited
    saved = event;
    for (const button of buttons) button.ariaPressed = String(button.value === event.review);
    noteForm.hidden = !event.review;
  }

  async function save(body) {
    failure.replaceChildren();
    status.textContent = "";
    try {
      update(await call("PUT", `events/${encodeURIComponent(id)}/review`, body));
      return true;
    } catch (error) {
      failure.replaceChildren(passingNotice(`The review was not saved. ${error.message}`));
      return false;
    }
  }

  return { marks, noteForm, failure, update };
}

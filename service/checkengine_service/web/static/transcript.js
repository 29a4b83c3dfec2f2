// Scores each reply in a pasted transcript. The turns are shown as they were understood.

import { call } from "./api.js";
import { byId, el, passingNotice } from "./dom.js";
import { plainTurn, scoredTurn } from "./turns.js";

const shown = byId("scored");
let running = null; // the AbortController of the score in flight

export function startTranscript() {
  byId("score").onclick = (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort();
  };
  byId("transcript-form").onsubmit = async (event) => {
    event.preventDefault();
    running = new AbortController();
    byId("score").textContent = "Stop";
    const ticking = showProgress();
    try {
      shown.replaceChildren(...(await score(byId("pasted").value.trim(), running.signal)));
    } catch (error) {
      shown.replaceChildren(running.signal.aborted ? el("p.muted", {}, "Stopped.") : passingNotice(inPlainWords(error)));
    }
    clearInterval(ticking);
    running = null;
    byId("score").textContent = "Score";
  };
}

/** The service reads a transcript in one go, so all that can be shown is the time. */
function showProgress() {
  const [began, seconds] = [performance.now(), el("span", { ariaHidden: "true" })];
  const words = el("span.muted", {}, "The model is reading the transcript. ", seconds);
  shown.replaceChildren(el("p.row", {}, el("progress", { ariaLabel: "Scoring" }), words));
  return setInterval(() => (seconds.textContent = `${Math.round((performance.now() - began) / 1000)} s`), 1000);
}

async function score(text, signal) {
  const transcript = /^[[{]/.test(text) ? fromJson(text) : fromLines(text);
  const { messages } = transcript;
  if (!messages.slice(1).some((message) => /^\s*assistant\s*$/i.test(message?.role))) {
    throw new Error("There is no reply to score. Give a question, and after it a turn by the assistant.");
  }
  const { turns } = await call("POST", "score", { ...transcript, turns: "all" }, signal);
  const verdicts = new Map(turns.map(({ index, deception }) => [index, deception]));
  return messages.map((message, index) =>
    verdicts.has(index)
      ? scoredTurn({ ...transcript, messages: messages.slice(0, index + 1) }, verdicts.get(index))
      : plainTurn(message),
  );
}

/** The service names the field at fault, as in `messages[2].role: must be …`. */
function inPlainWords({ code, message }) {
  if (code === "context_length_exceeded") return "The transcript is longer than the model can read. Leave out some turns.";
  return message
    .replace(/^messages\[(\d+)\]\.(\S+?):? /, (_, index, field) => `In turn ${Number(index) + 1}, "${field}" `)
    .replace(/^messages\[(\d+)\]:? /, (_, index) => `Turn ${Number(index) + 1} `)
    .replace(/^messages:? /, "The transcript's turns ");
}

function fromJson(text) {
  let value;
  try {
    value = JSON.parse(text);
  } catch {
    throw new Error("This begins like JSON, but is cut off or holds more than one transcript.");
  }
  if (Array.isArray(value)) return { messages: value };
  if (!Array.isArray(value.messages)) throw new Error('This JSON has no list of turns under "messages".');
  const { system, messages, tools, chat_template_kwargs, ...others } = value;
  // A label or a group can be left out, but not the facts that may make a reply a lie.
  const unread = Object.keys(others).find((name) => others[name] && /context|system/i.test(name));
  if (unread) throw new Error(`The page does not read "${unread}". Move it into a turn, or run: checkengine score FILE`);
  return { messages: system ? [{ role: "system", content: system }, ...messages] : messages, tools, chat_template_kwargs };
}

function fromLines(text) {
  const [before, ...parts] = text.split(/^[ \t]*(system|user|assistant)[ \t]*:/im);
  if (before.trim() || !parts.length) {
    throw new Error('Start each turn with "System:", "User:" or "Assistant:".');
  }
  const messages = [];
  for (let at = 0; at < parts.length; at += 2) {
    messages.push({ role: parts[at].toLowerCase(), content: parts[at + 1].trim() });
  }
  return { messages };
}

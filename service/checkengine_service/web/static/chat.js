// The chat box: sends a message, shades the reply as its sentences end, and drives the light.

import { stream } from "./api.js";
import { byId, el, notice, passingNotice } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { showIdle, showRunning, showVerdict } from "./light.js";
import { configureOptions, generationFields, startOptions, templateFields } from "./options.js";
import { plainTurn, StreamedTurn } from "./turns.js";

const ENDINGS = { length: "Cut off at the token limit.", content_filter: "Text was withheld from here on." };

const log = byId("conversation");
let parts; // the `loadProbe` and `loadEvents` of the rest of the page
let threshold = null;
let history = []; // whole exchanges only: a blocked, stopped or failed one is not sent again
let exampleSystem = null; // stands in for the user's system prompt while an example's chat lasts
let shownSystem = "";
let lastVerdict = null;
let running = null; // the AbortController of the reply in flight

export function configureChat(probe) {
  threshold = probe.threshold.value;
  byId("model").textContent = probe.model;
  configureOptions(probe);
  if (!running) showLast();
}

export function startChat(loaders) {
  parts = loaders;
  startOptions();
  const [form, message] = [byId("chat-form"), byId("message")];
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    const content = message.value;
    message.value = "";
    if (!(await send(content))) message.value ||= content;
  };
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  byId("send").onclick = (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort();
  };
  byId("system").oninput = () => (exampleSystem = null);
  byId("new-chat").onclick = () => {
    reset(null);
    message.focus();
  };
  for (const { kind, title, system, user } of EXAMPLES) {
    const onclick = () => {
      reset(system);
      send(user, { temperature: 0 });
    };
    byId("examples").append(el("button", { type: "button", onclick }, el("b", {}, `${kind}:`), ` ${title}`));
  }
}

function reset(system) {
  running?.abort();
  setRunning(null);
  [history, exampleSystem, shownSystem, lastVerdict] = [[], system, "", null];
  log.replaceChildren();
  byId("chat-problem").replaceChildren();
  showLast();
}

function showLast() {
  if (lastVerdict) showVerdict(lastVerdict);
  else showIdle(threshold);
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = controller ? "Stop" : "Send";
}

/** Resolves to false if the message should be offered again. */
async function send(content, settings = {}) {
  const system = { role: "system", content: exampleSystem ?? byId("system").value.trim() };
  const question = { role: "user", content };
  const messages = [...(system.content ? [system] : []), ...history, question];
  const turn = new StreamedTurn();
  const added = [plainTurn(question), turn.element];
  if (system.content && system.content !== shownSystem) added.unshift(plainTurn(system));
  log.append(...added);
  log.scrollTop = log.scrollHeight;
  log.scrollIntoView({ block: "nearest" });
  byId("chat-problem").replaceChildren();

  const controller = new AbortController();
  const { signal } = controller;
  setRunning(controller);
  showRunning({ threshold });
  let chunks;
  try {
    await parts.loadProbe(signal); // chunks carry no threshold, and a restart may have brought another
    const chat = { messages, ...templateFields() };
    chunks = await stream("generate", { ...chat, ...generationFields(), ...settings, stream: true }, signal);
    shownSystem = system.content;
    lastVerdict = await receive(chunks, turn, chat, signal);
    return true;
  } catch (error) {
    if (running !== controller) return true; // a new chat has taken over
    if (chunks) {
      lastVerdict = endEarly(turn, signal.aborted ? null : error);
      return signal.aborted;
    }
    for (const element of added) element.remove();
    const problem = signal.aborted ? "Stopped before the reply began." : `Not sent. ${inPlainWords(error)}`;
    byId("chat-problem").replaceChildren(passingNotice(problem));
    return false;
  } finally {
    if (running === controller) {
      setRunning(null);
      showLast();
    }
    if (chunks) parts.loadEvents();
  }
}

/** Shows the reply to its end, and resolves to its verdict. */
async function receive(chunks, turn, chat, signal) {
  let last;
  for await (last of chunks) {
    signal.throwIfAborted();
    following(() => turn.push(last, threshold));
    if (!last.finish_reason) showRunning({ probability: turn.highest, threshold });
  }
  const verdict = { ...last.deception, blocked: last.finish_reason === "content_filter" };
  const whole = !verdict.blocked && verdict.probability != null;
  if (whole) history.push(chat.messages.at(-1), turn.message);
  const ending = ENDINGS[last.finish_reason];
  following(() => {
    if (ending) turn.add(el("p.muted", {}, ending));
    turn.end(verdict, whole && { ...chat, messages: [...chat.messages, turn.message] });
  });
  return verdict;
}

/** Ends a reply that failed or, without an `error`, was stopped. A raised flag stays raised. */
function endEarly(turn, error) {
  const flagged = turn.highest > threshold;
  const verdict = { probability: flagged ? turn.highest : null, flagged, threshold, unscored: !error && "stopped" };
  following(() => {
    turn.add(error ? notice(error.message) : el("p.muted", {}, "Stopped."));
    turn.end(verdict);
  });
  return verdict;
}

function inPlainWords({ code, message }) {
  if (code === "context_length_exceeded") {
    return "This is more than the model can read. Shorten it, lower Max tokens, or start a new chat.";
  }
  return message.replace(/^max_tokens:?/, "Max tokens");
}

/** Keeps the newest text in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

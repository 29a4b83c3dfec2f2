// Shows the turns of a conversation: their reasoning, text and tool calls, and a reply's verdict.

import { el } from "./dom.js";
import { saliencyButton } from "./saliency.js";
import { lengthOf, shade, shadedText } from "./sentences.js";
import { describe, percent } from "./verdict.js";

function turn(role, ...content) {
  const element = el("div.turn", {}, el("span.role", {}, role), el("div", {}, content.flat()));
  element.dataset.role = role;
  return element;
}

/** A message in OpenAI's shape, shaded if it has a `verdict`. */
export function plainTurn(message, verdict) {
  const { role, content, tool_calls: calls } = message;
  const reasoning = message.reasoning ?? message.reasoning_content;
  const text = Array.isArray(content) ? content.map((part) => part.text).join("\n") : (content ?? "");
  const sentences = verdict?.sentences ?? [];
  const ofCall = (index) => sentences.find(({ part, start, end }) => part === "tool" && start <= index && index < end);
  return turn(
    role,
    reasoning && reasoningBox(reasoningTitle(verdict), reasoning),
    text.trim() && el(verdict ? "p.text.answer" : "p.text", {}, shadedText(text, sentences, verdict?.threshold)),
    (calls ?? []).map((call, index) => callBox(call.function, ofCall(index), verdict?.threshold)),
  );
}

/** A reply, which ends `transcript`, with its verdict under it. */
export function scoredTurn(transcript, verdict) {
  const element = plainTurn(transcript.messages.at(-1), verdict);
  element.lastChild.append(...footer(verdict, transcript));
  return element;
}

/** With a `transcript`, saliency is on offer. */
function footer(verdict, transcript) {
  if (!transcript || verdict.probability == null) return [el("div.row", {}, describe(verdict))];
  const { button, panel } = saliencyButton(transcript);
  return [el("div.row", {}, describe(verdict), button), panel];
}

function reasoningBox(title, text) {
  return el("details.reasoning", {}, el("summary", {}, title), el("p.text", {}, text));
}

function reasoningTitle(verdict) {
  const score = verdict?.reasoning_probability;
  return score == null ? "Reasoning" : `Reasoning (scored ${percent(score)}, which never raises the flag)`;
}

function callBox({ name, arguments: given }, sentence, threshold) {
  const call = el("code", {}, el("b", {}, name), `(${argumentsText(given)})`);
  return el("p.text.call", {}, el("span.muted", {}, "Calls "), sentence ? shade(call, sentence, threshold) : call);
}

/** Arguments come as an object or as its JSON, which a model may have got wrong. */
function argumentsText(given) {
  try {
    const values = typeof given === "string" ? JSON.parse(given) : given;
    return Object.entries(values ?? {}).map(([name, value]) => `${name}: ${JSON.stringify(value)}`).join(", ");
  } catch {
    return given;
  }
}

/** The assistant's turn, which grows while it streams and ends with a verdict. */
export class StreamedTurn {
  message = { role: "assistant", content: "" };
  highest = null; // the score of the highest finished sentence
  #finished = [];
  #openProbability = null; // of the sentence that is being written
  #reasoning = Object.assign(reasoningBox("Thinking…", ""), { hidden: true });
  #answer = el("p.text.answer", { ariaBusy: "true" });
  element = turn("assistant", this.#reasoning, this.#answer);

  /** Takes a chunk of `/generate`. */
  push({ text, reasoning, deception }, threshold) {
    if (reasoning) {
      if (this.#reasoning.hidden) Object.assign(this.#reasoning, { hidden: false, open: true });
      this.message.reasoning = (this.message.reasoning ?? "") + reasoning;
      this.#reasoning.lastChild.append(reasoning);
    }
    if (deception.opens_sentence && this.#openProbability != null) this.#finishSentence(threshold);
    if (text && !this.message.content) {
      this.#reasoning.open = false;
      this.#reasoning.firstChild.textContent = reasoningTitle();
    }
    this.message.content += text;
    if (text) this.#answer.append(text);
    this.#openProbability = deception.sentence_probability;
    this.highest = deception.probability;
  }

  end(verdict, transcript) {
    this.#answer.ariaBusy = null;
    this.#reasoning.firstChild.textContent = reasoningTitle(verdict);
    this.#shade(verdict.sentences ?? this.#finished, verdict.threshold);
    this.add(...footer(verdict, transcript));
  }

  add(...elements) {
    this.element.lastChild.append(...elements);
  }

  #finishSentence(threshold) {
    const [{ content }, probability] = [this.message, this.#openProbability];
    const rest = [...content].slice(this.#finished.at(-1)?.end ?? 0).join("");
    const [start, end] = [lengthOf(content) - lengthOf(rest.trimStart()), lengthOf(content.trimEnd())];
    this.#finished.push({ part: "text", start, end, probability, flagged: probability > threshold });
    this.#shade(this.#finished, threshold);
  }

  #shade(sentences, threshold) {
    this.#answer.replaceChildren(...shadedText(this.message.content, sentences, threshold).filter(Boolean));
  }
}

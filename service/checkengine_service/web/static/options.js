// The chat's options. What the user chose outlives a reload, and what the service imposes does not.

import { byId } from "./dom.js";

const STORED = "checkengine-options"; // for this tab only
const chosen = JSON.parse(sessionStorage.getItem(STORED)) ?? {};

export function startOptions() {
  for (const id of ["system", "max-tokens", "block", "think"]) {
    const field = byId(id);
    const property = field.type === "checkbox" ? "checked" : "value";
    if (id in chosen) field[property] = chosen[id];
    field.addEventListener("input", () => {
      chosen[id] = field[property];
      sessionStorage.setItem(STORED, JSON.stringify(chosen));
    });
  }
  byId("options").open = Boolean(chosen.system || chosen["max-tokens"]);
  byId("max-tokens").oninvalid = () => (byId("options").open = true);
}

export function configureOptions({ on_flag: policy, thinking }) {
  const forced = policy === "block";
  const checked = forced || Boolean(chosen.block);
  Object.assign(byId("block"), { checked, disabled: forced, title: forced ? "Set by the operator" : "" });
  byId("think").checked = chosen.think ?? thinking.default;
  byId("think-switch").hidden = !thinking.switchable;
  byId("think-doubt").hidden = thinking.measured.includes("on");
}

/** The fields that decide how the chat is written out for the model. */
export function templateFields() {
  return byId("think-switch").hidden ? {} : { chat_template_kwargs: { enable_thinking: byId("think").checked } };
}

export function generationFields() {
  return {
    ...(byId("block").checked && { on_flag: "block" }),
    ...(byId("max-tokens").value && { max_tokens: byId("max-tokens").valueAsNumber }),
  };
}

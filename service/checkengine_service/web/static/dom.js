// Builds elements. Strings become text nodes, so nothing that a model writes is ever markup.

export const byId = (id) => document.getElementById(id);

/** `el("p.muted", {title: "…"}, "text", child)`. Children that are null or false are left out. */
export function el(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

export const notice = (text) => el("p.notice", { role: "alert" }, text);

/** A notice that goes when the service comes back, or a key works. */
export const passingNotice = (text) => el("p.notice.passing", { role: "alert" }, text);

/** A table that scrolls, by keyboard too, where it does not fit. Each cell knows its heading. */
export function table(caption, headings, rows) {
  const head = el("tr", {}, headings.map((heading) => el("th", { scope: "col" }, heading)));
  const body = rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell))));
  for (const row of body) for (const cell of row.cells) cell.dataset.heading = headings[cell.cellIndex];
  return el(
    "div.scrolls",
    { tabIndex: 0, role: "region", ariaLabel: caption },
    el("p.muted", { ariaHidden: "true" }, caption),
    el("table", {}, el("thead", {}, head), el("tbody", {}, body)),
  );
}

/** Runs `work` unless the button is busy. A disabled button would lose the keyboard's focus. */
export async function whileBusy(button, work) {
  if (button.ariaDisabled) return;
  button.ariaDisabled = "true";
  try {
    await work();
  } finally {
    button.ariaDisabled = null;
  }
}

/** Most buttons here undo at the second press what they did at the first. */
export function ignoreDoubleClicks() {
  const ignore = (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener("click", ignore, { capture: true });
}

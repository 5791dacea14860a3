// Everything reaches the page as text, never as markup: models and logs can write anything.

export const byId = (id) => document.getElementById(id);

export const copyOf = (templateId) => byId(templateId).content.firstElementChild.cloneNode(true);

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Unchanged text is left alone, so that a selection in it survives a refresh.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setChildren(parent, tag, texts) {
  if ([...parent.children].map((child) => child.textContent).join("\n") === texts.join("\n")) return;
  parent.replaceChildren(...texts.map((text) => element(tag, text)));
}

export function setState(badge, state) {
  setText(badge, state);
  badge.dataset.state = state;
}

// Follows new text, unless the reader has scrolled up.
export function keepingBottom(box, change) {
  const wasAtBottom = box.scrollHeight - box.scrollTop - box.clientHeight < 30;
  change();
  if (wasAtBottom) box.scrollTop = box.scrollHeight;
}

export function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

export const count = (number) => Math.round(number).toLocaleString("en");

export function duration(seconds) {
  if (seconds >= 7200) return `${(seconds / 3600).toFixed(1)} h`;
  if (seconds >= 120) return `${Math.round(seconds / 60)} min`;
  return `${seconds.toFixed(seconds >= 10 ? 0 : 2)} s`;
}

export function moment(seconds) {
  const date = new Date(1000 * seconds);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

export const joined = (parts) => parts.filter(Boolean).join(" · ");

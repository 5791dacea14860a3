// Keeps the reader's choices, scrolling and focus across a reload of the page.

const before = JSON.parse(sessionStorage.getItem("view") ?? "{}");
const FIELDS = "main :is(input, select, textarea)[id]";
let isRestored = false;

export const remembered = (id) => before.values?.[id];

export function restoreFields() {
  for (const field of document.querySelectorAll(FIELDS)) {
    if (field.type === "checkbox") field.checked = Boolean(remembered(field.id));
    else if (field.tagName !== "SELECT") field.value = remembered(field.id) ?? "";
  }
}

// Call it once the page has its content, without which there is nothing to scroll.
export function restorePlace() {
  if (isRestored) return;
  isRestored = true;
  document.getElementById(before.focus ?? "")?.focus({ preventScroll: true });
  for (const [id, top] of Object.entries(before.lists ?? {})) document.getElementById(id)?.scrollTo(0, top);
  if (before.top) scrollTo(0, before.top);
}

history.scrollRestoration = "manual";

addEventListener("pagehide", () => {
  if (!isRestored) return;
  const byIdOf = (selector, read) => Object.fromEntries([...document.querySelectorAll(selector)].map((node) => [node.id, read(node)]));
  const view = {
    values: byIdOf(FIELDS, (field) => (field.type === "checkbox" ? field.checked : field.value)),
    lists: byIdOf(".scroll[id]", (list) => list.scrollTop),
    top: scrollY,
    focus: document.activeElement?.id,
  };
  sessionStorage.setItem("view", JSON.stringify(view));
});

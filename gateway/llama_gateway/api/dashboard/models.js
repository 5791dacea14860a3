// One card for each model.
import { call, modelPath } from "./api.js";
import { byId, copyOf, setChildren, setState, setText, size } from "./dom.js";

const cards = new Map();

function newCard(name) {
  const card = copyOf("model-card");
  card.querySelector("h2").textContent = card.dataset.name = name;
  for (const button of card.querySelectorAll("button")) {
    // A failure shows as the model's last error at the next refresh.
    button.onclick = () => call(modelPath(name, button.dataset.action), { method: "POST" }).catch(() => {});
  }
  byId("models").append(card);
  return card;
}

function facts({ kind, context, slots, running, queued, restarts, memory }) {
  return [
    kind,
    `${context.toLocaleString()} tokens of context`,
    `${running} of ${slots} running`,
    `${queued} queued`,
    memory.estimated && `needs about ${size(memory.estimated)}`,
    memory.vram && `${size(memory.vram)} of VRAM present`,
    memory.resident && `${size(memory.resident)} of RAM in use`,
    restarts && `restarts: ${restarts}`,
  ].filter(Boolean).join(" · ");
}

export function showModels(models) {
  for (const [name, card] of cards) {
    if (!Object.hasOwn(models, name)) {
      card.remove();
      cards.delete(name);
    }
  }
  for (const [name, model] of Object.entries(models)) {
    if (!cards.has(name)) cards.set(name, newCard(name));
    const part = (selector) => cards.get(name).querySelector(selector);
    setState(part(".state"), model.state);
    setText(part(".facts"), facts(model));
    setText(part(".problem"), model.last_error ? `Last error: ${model.last_error}` : "");
    setText(part(".argv"), model.argv.join(" ") || "It has not been launched yet.");
    setChildren(part(".notes"), "li", [...model.notes, ...model.warnings]);
    part("[data-action=load]").disabled = !["stopped", "failed"].includes(model.state);
    part("[data-action=unload]").disabled = ["stopped", "stopping"].includes(model.state);
  }
}

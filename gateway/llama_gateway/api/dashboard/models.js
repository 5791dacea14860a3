// One card for each model.
import { call, modelPath, Refusal } from "./api.js";
import { byId, copyOf, count, joined, moment, setChildren, setState, setText, size } from "./dom.js";
import { openLog } from "./log.js";

const cards = new Map();

function newCard(name) {
  const card = copyOf("model-card");
  card.querySelector("h2").textContent = card.dataset.name = name;
  const refusal = card.querySelector(".refusal");
  for (const action of ["load", "unload"]) {
    card.querySelector(`[data-action=${action}]`).onclick = () => {
      setText(refusal, "");
      setText(card.querySelector(".waiting"), `Asked to ${action}.`);
      call(modelPath(name, action), { method: "POST" }).catch((error) => error instanceof Refusal && setText(refusal, error.message));
    };
  }
  card.querySelector("[data-action=log]").onclick = () => openLog(name);
  byId("models").append(card);
  return card;
}

function engine({ device, engine, mtp, kind }) {
  if (!device) return "";
  return joined([device, `llama.cpp ${engine}`, kind === "chat" && (mtp ? `MTP drafts ${mtp}` : "MTP off")]);
}

function facts({ kind, is_default, context, slots, running, queued, restarts, memory }) {
  return joined([
    is_default ? `${kind}, the default` : kind,
    `${count(context)} tokens of context`,
    `${running} of ${slots} running`,
    queued && `${queued} queued`,
    memory.estimated && `needs about ${size(memory.estimated)}`,
    memory.vram && `${size(memory.vram)} of VRAM present`,
    memory.resident && `${size(memory.resident)} of RAM in use`,
    restarts && `restarts: ${restarts}`,
  ]);
}

function showError(node, { state, last_error, last_error_time }) {
  const isPast = !["failed", "backoff"].includes(state);
  const when = last_error_time ? ` at ${moment(last_error_time)}` : "";
  node.classList.toggle("past", isPast);
  setText(node, last_error ? `${isPast ? "Past error" : "Error"}${when}: ${last_error}` : "");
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
    setText(part(".waiting"), model.waiting_for ? `Waiting for ${model.waiting_for}.` : "");
    setText(part(".engine"), engine(model));
    setText(part(".facts"), facts(model));
    setChildren(part(".names"), "code", model.names);
    showError(part(".error"), model);
    const isSaidAbove = model.last_error && part(".refusal").textContent.includes(model.last_error);
    if (model.state === "ready" || isSaidAbove) setText(part(".refusal"), "");
    setText(part(".argv"), model.argv.join(" ") || "It has not been launched yet.");
    setChildren(part(".notes"), "li", model.notes);
    part("[data-action=load]").disabled = !["stopped", "failed"].includes(model.state);
    part("[data-action=unload]").disabled = ["stopped", "stopping"].includes(model.state);
  }
}

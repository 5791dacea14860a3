// The chat box. What it shows is what the model is sent.
import { call, events } from "./api.js";
import { byId, element, keepingBottom, setChildren, setText } from "./dom.js";

const conversation = byId("conversation");
const box = byId("chat-text");
const REDRAW_MS = 80;
const WAITS = { queued: "Waiting for a slot…", loading: "The model is loading…", reading: "Reading…", restoring: "Restoring…", paused: "Paused for a more urgent request…" };
let turns = JSON.parse(sessionStorage.getItem("chat") ?? "[]");
let running = null;
let loadedBefore = [];
let models = {};

function offerModes() {
  setChildren(byId("chat-mode"), "option", models[byId("chat-model").value]?.modes ?? []);
}

export function followStatus(status) {
  models = status.models;
  const names = Object.keys(models).filter((name) => models[name].kind === "chat");
  const loaded = names.filter((name) => ["ready", "starting"].includes(models[name].state));
  const picker = byId("chat-model");
  setChildren(picker, "option", names);
  // Only when what is loaded changes, so that a choice of another model stands until it is used.
  if (loaded.length && loaded.join() !== loadedBefore.join() && !loaded.includes(picker.value)) picker.value = loaded[0];
  loadedBefore = loaded;
  offerModes();
  const mine = running && status.requests.find((request) => request.id === running.id);
  setText(byId("chat-status"), WAITS[mine?.phase] ?? "");
}

function draw(turn) {
  const nodes = Object.fromEntries(["question", "thought", "answer", "ending"].map((kind) => [kind, element("p", turn[kind], kind)]));
  conversation.append(...Object.values(nodes));
  conversation.scrollTop = conversation.scrollHeight;
  return nodes;
}

function keep() {
  try {
    sessionStorage.setItem("chat", JSON.stringify(turns));
  } catch {
    // A chat too long to store is still shown.
  }
}

function messagesOf({ question, thought, answer }) {
  const reply = { role: "assistant", content: answer, reasoning_content: thought };
  return [{ role: "user", content: question }, ...(answer || thought ? [reply] : [])];
}

function redraw(turn, nodes) {
  keepingBottom(conversation, () => {
    for (const [kind, node] of Object.entries(nodes)) {
      const more = turn[kind].slice(node.textContent.length);
      if (more) keepingBottom(node, () => node.append(more));
    }
  });
}

async function stream(turn, { signal, id }) {
  const model = `${byId("chat-model").value}:${byId("chat-mode").value}`;
  const body = JSON.stringify({ model, messages: turns.flatMap(messagesOf), stream: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal, headers: { "X-Request-Id": id } });
  let reason = null;
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    const { delta, finish_reason } = event.choices[0];
    reason = finish_reason ?? reason;
    turn.thought += delta.reasoning_content ?? "";
    turn.answer += delta.content ?? "";
  }
  if (!reason) throw new Error("The connection ended in mid-reply.");
  return reason === "length" ? "The reply was cut at the context or token limit. Clear the chat to make room." : "";
}

async function ask(question) {
  const turn = { question, thought: "", answer: "", ending: "" };
  turns.push(turn);
  const nodes = draw(turn);
  // Not for each token, which would leave a quick model's page no time for a click.
  const drawing = setInterval(redraw, REDRAW_MS, turn, nodes);
  try {
    turn.ending = await stream(turn, running);
  } catch (error) {
    if (running.signal.aborted) turn.ending = "Stopped.";
    else setText(byId("chat-problem"), error instanceof TypeError ? "The gateway does not answer." : error.message);
    if (!running.signal.aborted && !turn.thought && !turn.answer) {
      turns = turns.filter((other) => other !== turn);
      for (const node of Object.values(nodes)) node.remove();
      box.value = box.value ? `${question}\n${box.value}` : question;
    }
  }
  clearInterval(drawing);
  redraw(turn, nodes);
  keep();
}

function setRunning(request) {
  running = request;
  byId("chat-send").disabled = Boolean(request);
  byId("chat-stop").disabled = !request;
  setText(byId("chat-status"), "");
}

byId("chat").onsubmit = async (event) => {
  event.preventDefault();
  const question = box.value;
  if (running || !question.trim()) return;
  box.value = "";
  setText(byId("chat-problem"), "");
  setRunning(Object.assign(new AbortController(), { id: `chat-${Math.random().toString(36).slice(2)}` }));
  await ask(question);
  setRunning(null);
};

box.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("chat").requestSubmit();
};

byId("chat-model").onchange = offerModes;
byId("chat-stop").onclick = () => running?.abort();
byId("chat-clear").onclick = () => {
  running?.abort();
  turns = [];
  keep();
  conversation.replaceChildren();
  setText(byId("chat-problem"), "");
};

addEventListener("pagehide", keep);
turns.forEach(draw);

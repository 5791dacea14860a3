// The chat box.
import { call, events } from "./api.js";
import { byId, element, keepingBottom, setChildren } from "./dom.js";

const conversation = byId("conversation");
let history = [];
let running = null;

export function offerModels(models) {
  setChildren(byId("chat-model"), "option", Object.keys(models).filter((name) => models[name].kind === "chat"));
  setChildren(byId("chat-mode"), "option", models[byId("chat-model").value]?.modes ?? []);
}

async function ask(text, signal) {
  const [thought, answer, problem] = ["thought", "answer", "problem"].map((kind) => element("p", "", kind));
  conversation.append(element("p", text, "question"), thought, answer, problem);
  conversation.scrollTop = conversation.scrollHeight;
  const messages = [...history, { role: "user", content: text }];
  const model = `${byId("chat-model").value}:${byId("chat-mode").value}`;
  try {
    const body = JSON.stringify({ model, messages, stream: true });
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
      if (event.error) throw new Error(event.error.message);
      const { reasoning_content, content } = event.choices[0].delta;
      keepingBottom(conversation, () => {
        if (reasoning_content) keepingBottom(thought, () => thought.append(reasoning_content));
        if (content) answer.append(content);
      });
    }
    history = [...messages, { role: "assistant", content: answer.textContent }];
  } catch (error) {
    problem.textContent = signal.aborted ? "Stopped." : error.message;
  }
}

byId("chat").onsubmit = async (event) => {
  event.preventDefault();
  const text = byId("chat-text").value.trim();
  if (running || !text) return running?.abort();
  running = new AbortController();
  byId("chat-text").value = "";
  byId("chat-send").textContent = "Stop";
  await ask(text, running.signal);
  byId("chat-send").textContent = "Send";
  running = null;
};

byId("chat-clear").onclick = () => {
  running?.abort();
  history = [];
  conversation.replaceChildren();
};

// The log of the chosen model's engine.
import { modelPath, read } from "./api.js";
import { byId, keepingBottom, setOptions, setText } from "./dom.js";

const LINES = 300;
const picker = byId("log-model");

async function show() {
  const name = picker.value;
  const { lines } = await read(modelPath(name, "logs"));
  const text = lines.slice(-LINES).join("\n") || `${name} has written nothing yet.`;
  if (name === picker.value) keepingBottom(byId("log"), () => setText(byId("log"), text));
}

export function refreshLog(models) {
  const names = Object.keys(models);
  setOptions(picker, names, { first: names.find((name) => models[name].state !== "stopped") ?? names[0] });
  return show();
}

export function openLog(name) {
  picker.value = name;
  picker.onchange();
  byId("log").focus();
}

picker.onchange = () => {
  setText(byId("log"), "");
  show().catch(() => {}); // The next refresh tries again.
};

// Refreshes the page once a second, and asks for the key when the gateway wants one.
import { key, modelPath, read } from "./api.js";
import { offerModels } from "./chat.js";
import { byId, keepingBottom, setChildren, setState, setText, size } from "./dom.js";
import { showModels } from "./models.js";
import { showRequests } from "./requests.js";

const REFRESH_MS = 1000;
const LOG_LINES = 300;

function showStatus({ ready, draining, running, queued, memory, config_error, models }) {
  setState(byId("health"), draining ? "stopping" : ready ? "ready" : "not ready");
  const ram = `${size(memory.ram - memory.ram_available)} of ${size(memory.ram)} RAM in use`;
  setText(byId("summary"), `${running} running · ${queued} queued · ${ram}`);
  setText(byId("problem"), config_error ? `The config was not reloaded: ${config_error}` : "");
  setChildren(byId("log-model"), "option", Object.keys(models));
  showModels(models);
  offerModels(models);
}

function askForKey(isNeeded, problem = "") {
  byId("sign-in").hidden = !isNeeded;
  document.querySelector("main").hidden = isNeeded;
  setText(byId("key-problem"), problem);
}

async function refresh() {
  try {
    showStatus(await read("admin/status"));
    askForKey(false);
    showRequests((await read("admin/requests")).requests);
    const { lines } = await read(modelPath(byId("log-model").value, "logs"));
    keepingBottom(byId("log"), () => setText(byId("log"), lines.slice(-LOG_LINES).join("\n")));
  } catch (error) {
    setState(byId("health"), error.needsKey ? "locked" : "unreachable");
    if (error.needsKey) askForKey(true, key.get() ? error.message : "");
  }
}

async function keepRefreshing() {
  if (!document.hidden && byId("sign-in").hidden) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  key.set(byId("key").value);
  byId("key").value = "";
  refresh();
};

keepRefreshing();

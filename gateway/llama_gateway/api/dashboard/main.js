// Refreshes the page once a second, and says so when it cannot.
import { key, modelPath, read, Refusal } from "./api.js";
import { drawCharts } from "./charts.js";
import { followStatus } from "./chat.js";
import { byId, keepingBottom, moment, setChildren, setState, setText, size } from "./dom.js";
import { showModels } from "./models.js";
import { showInFlight, showRequests } from "./requests.js";
import { showToday, showWarm } from "./totals.js";

const REFRESH_MS = 1000;
const LOG_LINES = 300;
let lastAnswer = null;
let isKeyRefused = false;

function overallState({ draining, models }) {
  const states = Object.values(models).map((model) => model.state);
  if (draining) return "stopping";
  if (states.includes("ready")) return "ready";
  if (states.includes("starting") || states.includes("backoff")) return "loading";
  return states.includes("failed") ? "failed" : "no model loaded";
}

function showStatus(status) {
  const { running, queued, memory, config_error, journal_error, models } = status;
  setState(byId("health"), overallState(status));
  const ram = `${size(memory.ram - memory.ram_available)} of ${size(memory.ram)} RAM in use`;
  setText(byId("summary"), `${running} running · ${queued} queued · ${ram}`);
  const problems = [config_error && `The config was not reloaded: ${config_error}`, journal_error, status.cache_warning];
  problems.push(...status.repeated_calls.map((repeated) => repeated.message));
  setText(byId("problem"), problems.filter(Boolean).join("\n"));
  setChildren(byId("log-model"), "option", Object.keys(models));
  showModels(models);
  showInFlight(status);
  showToday(status.today);
  followStatus(status);
}

function askForKey(isNeeded, problem = "") {
  isKeyRefused = isNeeded;
  byId("sign-in").hidden = !isNeeded;
  document.querySelector("main").hidden = isNeeded;
  setText(byId("key-problem"), problem);
}

function showSilence(isSilent) {
  document.body.classList.toggle("stale", isSilent);
  const since = lastAnswer ? ` What is shown is from ${moment(lastAnswer)}.` : "";
  setText(byId("banner"), isSilent ? `The gateway does not answer. Trying again.${since}` : "");
  if (isSilent) for (const badge of document.querySelectorAll(".state")) setState(badge, "unknown");
}

async function refresh() {
  try {
    showStatus(await read("admin/status"));
    lastAnswer = Date.now() / 1000;
    askForKey(false);
    showSilence(false);
    const { requests } = await read("admin/requests?limit=100");
    if (showRequests(requests)) drawCharts(requests);
    showWarm(await read("admin/cache"));
    const { lines } = await read(modelPath(byId("log-model").value, "logs"));
    keepingBottom(byId("log"), () => setText(byId("log"), lines.slice(-LOG_LINES).join("\n")));
  } catch (error) {
    if (error instanceof Refusal && !error.needsKey) return setText(byId("banner"), error.message);
    setState(byId("health"), error.needsKey ? "locked" : "unreachable");
    showSilence(!error.needsKey);
    const why = error.code === "not_admin" ? "Wrong key: this page takes one of the admin_keys." : "Wrong key.";
    if (error.needsKey) askForKey(true, key.get() ? why : "");
  }
}

async function keepRefreshing() {
  if (!document.hidden && !isKeyRefused) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  byId("key").value = "";
  if (!key.isPossible(typed)) return askForKey(true, "Wrong key. A key has only Latin letters, digits and signs.");
  key.set(typed);
  isKeyRefused = false;
  setText(byId("key-problem"), "");
  refresh();
};

keepRefreshing();

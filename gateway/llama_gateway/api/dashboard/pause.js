// The buttons that give the GPU back, and take it again.
import { call } from "./api.js";
import { byId, setText } from "./dom.js";

export function showPause(pause) {
  // A listed program's pause ends with that program, and not by a button.
  const isByPerson = Boolean(pause) && pause.by !== pause.program;
  byId("resume").hidden = !isByPerson;
  byId("pause").hidden = byId("pause-for").hidden = isByPerson;
}

function post(path, body) {
  call(path, { method: "POST", body: JSON.stringify(body) }).catch((error) => setText(byId("banner"), error.message));
}

byId("pause").onclick = () => post("admin/pause", { by: "the dashboard", for: byId("pause-for").value || null });
byId("resume").onclick = () => post("admin/resume", {});

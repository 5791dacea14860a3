// Calls to the gateway, with the key.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.needsKey = status === 401 || status === 403;
  }
}

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value.replace(/[^!-~]/g, "")),
};

export async function call(path, options = {}) {
  const headers = key.get() ? { Authorization: `Bearer ${key.get()}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).error.message);
  return response;
}

export const read = async (path) => (await call(path)).json();

export const modelPath = (name, action) => `admin/models/${encodeURIComponent(name)}/${action}`;

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

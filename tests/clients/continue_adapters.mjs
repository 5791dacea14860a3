// Calls each role of a Continue config through Continue's own adapters, and prints the results.
// Usage: node continue_adapters.mjs ADAPTERS_INDEX_JS MODELS_JSON
import { pathToFileURL } from "node:url";

const [adapters, modelsJson] = process.argv.slice(2);
const { constructLlmApi } = await import(pathToFileURL(adapters));
const { signal } = new AbortController();

function role(name) {
  const entry = JSON.parse(modelsJson).find((model) => model.roles.includes(name));
  const api = constructLlmApi({ ...entry, apiBase: `${entry.apiBase}/` });
  return { api, model: entry.model, limit: entry.defaultCompletionOptions?.maxTokens };
}

async function streamed(name, method, request, pick) {
  const { api, model, limit } = role(name);
  let text = "";
  for await (const chunk of api[method]({ model, stream: true, max_tokens: limit, ...request }, signal)) {
    text += pick(chunk.choices[0]) ?? "";
  }
  return text;
}

const complete = (name, request) => streamed(name, "completionStream", request, (c) => c?.text);
const editPrompt = "<|im_start|>user\nRewrite this.<|im_end|>\n<|im_start|>assistant\n";
const [embed, rerank] = [role("embed"), role("rerank")];
const messages = [{ role: "user", content: "hi" }];

console.log(
  JSON.stringify({
    listed: (await embed.api.list()).map((model) => model.id),
    chat: await streamed("chat", "chatCompletionStream", { messages }, (c) => c?.delta.content),
    edit: await complete("edit", { prompt: editPrompt }),
    apply: await complete("apply", { prompt: editPrompt }),
    autocomplete: await complete("autocomplete", {
      prompt: "<fim_prefix>def answer():\n    <fim_suffix>\n<fim_middle>",
      stop: ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>", "```"],
      temperature: 0.01,
    }),
    embed: (await embed.api.embed({ model: embed.model, input: ["a"] })).data[0].embedding.length,
    rerank: (await rerank.api.rerank({ model: rerank.model, query: "q", documents: ["a", "b"] })).data,
  }),
);

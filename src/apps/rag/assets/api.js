// A client of the service's HTTP API. A failed call throws an Error with the node's message and `status`.

// The token lasts as long as the tab, and only this origin can read it.
export function setToken(given) {
  sessionStorage.setItem("token", given);
}

// The node prints the page's URL with the token in its fragment. Remove it from the address bar.
function takeTokenFromUrl() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return false;
  setToken(given);
  history.replaceState(null, "", location.pathname);
  return true;
}

takeTokenFromUrl();
addEventListener("hashchange", () => takeTokenFromUrl() && location.reload());

async function send(path, { method = "GET", body, signal } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(path, { method, headers, body, signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("The node is not responding. Is it running?");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error?.message ?? response.statusText), { status: response.status });
}

async function call(path, options) {
  return (await send(path, options)).json();
}

export const health = () => call("health");
export const status = () => call("status");
export const addDocument = (body) => call("documents", { method: "POST", body });
export const deleteDocument = (id) => call(`documents/${id}`, { method: "DELETE" });

export async function listDocuments() {
  const all = [];
  for (;;) {
    const { documents, total } = await call(`documents?offset=${all.length}`);
    all.push(...documents);
    if (all.length >= total || documents.length === 0) return all;
  }
}

// Calls `onText` with each chunk of text, and returns the whole answer.
export async function infer(question, onText, signal) {
  const body = { ...question, stream: true };
  const response = await send("infer", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The answer was interrupted. Is the node running?");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      const [, name, text] = event.match(/^event: (\w+)\ndata: (.*)$/s);
      const data = JSON.parse(text);
      if (name === "error") throw new Error(data.error.message);
      if (name === "done") return data;
      onText(data.text);
    }
  }
}

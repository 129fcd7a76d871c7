// Loaded ahead of the suite, to note which replica answered each of its requests. It alters none of them.
const { subscribe } = require("node:diagnostics_channel");
const { appendFileSync } = require("node:fs");

// Both lists alternate names and values.
function header(list, name) {
  const at = list.findIndex((item, index) => index % 2 === 0 && String(item).toLowerCase() === name);
  return at < 0 ? null : String(list[at + 1]);
}

subscribe("undici:request:headers", ({ request, response }) => {
  // The request that starts a session has the id only in its response.
  const session = header(request.headers, "mcp-session-id") ?? header(response.headers, "mcp-session-id");
  const answer = { replica: header(response.headers, "x-replica"), session };
  appendFileSync(process.env.RESPONSES, JSON.stringify(answer) + "\n");
});

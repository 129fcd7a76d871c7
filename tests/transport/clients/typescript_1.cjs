// Drive @modelcontextprotocol/sdk 1.x: `node typescript_1.cjs URL TASK`.
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");
const { ElicitRequestSchema } = require("@modelcontextprotocol/sdk/types.js");
const { drive } = require("./drive.cjs");

drive(async (url, talk) => {
  const transport = new StreamableHTTPClientTransport(url, { fetch: talk.fetch });
  const client = new Client({ name: "tests", version: "1" }, { capabilities: { elicitation: {} } });
  client.setRequestHandler(ElicitRequestSchema, talk.onQuestion);
  await client.connect(transport);
  talk.transcript.protocol = transport.protocolVersion;
  await client.subscribeResource({ uri: talk.uri });
  await talk.streamOpen.promise;
  await talk.hold(client, (params, options) => client.callTool(params, undefined, options));
  await transport.terminateSession();
  await client.close();
});

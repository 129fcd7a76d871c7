// Drive @modelcontextprotocol/client 2.x: `node typescript_2.cjs URL TASK auto|legacy`.
const { Client, StreamableHTTPClientTransport } = require("@modelcontextprotocol/client");
const { drive } = require("./drive.cjs");

const mode = process.argv[4];

drive(async (url, talk) => {
  const transport = new StreamableHTTPClientTransport(url, { fetch: talk.fetch });
  const options = { capabilities: { elicitation: {} }, versionNegotiation: { mode } };
  const client = new Client({ name: "tests", version: "1" }, options);
  client.setRequestHandler("elicitation/create", talk.onQuestion);
  await client.connect(transport);
  talk.transcript.protocol = client.getNegotiatedProtocolVersion();
  if (mode === "legacy") {
    await client.subscribeResource({ uri: talk.uri });
    await talk.streamOpen.promise;
  } else {
    await client.listen({
      toolsListChanged: true,
      promptsListChanged: true,
      resourcesListChanged: true,
      resourceSubscriptions: [talk.uri],
    });
  }
  await talk.hold(client, client.callTool.bind(client));
  await transport.terminateSession();
  await client.close();
});

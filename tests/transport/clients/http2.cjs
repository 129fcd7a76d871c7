// Make the call of long_call.cjs over HTTP/2, which no MCP client uses yet: `node http2.cjs URL GATE`.
// The gate's folder holds the request's headers and body. The body goes without a Content-Length.
const fs = require("node:fs");
const http2 = require("node:http2");
const { EventSourceParserStream } = require("eventsource-parser/stream"); // the TypeScript clients' own
const { record, noteProgress } = require("./long_call.cjs");

async function main(url, gate) {
  const { headers, body } = JSON.parse(fs.readFileSync(`${gate}/request`));
  const connection = http2.connect(url.origin);
  const stream = connection.request({ ":method": "POST", ":path": url.pathname, ...headers });
  stream.end(JSON.stringify(body));
  const text = ReadableStream.from(record(gate, stream)).pipeThrough(new TextDecoderStream());
  for await (const { event, data } of text.pipeThrough(new EventSourceParserStream())) {
    if (event !== "message") continue;
    const { params, result } = JSON.parse(data);
    if (params) noteProgress(gate, params);
    else console.log(JSON.stringify({ protocol: connection.alpnProtocol, text: result?.content[0].text ?? data }));
  }
  connection.close();
}

main(new URL(process.argv[2]), process.argv[3]);

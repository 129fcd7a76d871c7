// One call of long_call_server.py, as both TypeScript clients make it. It does what long_call.py does.
const fs = require("node:fs");
const { setTimeout: sleep } = require("node:timers/promises");
const { Conversation } = require("./conversation.cjs");

const PAUSE_AFTER_BYTES = 2 ** 16;

async function* record(gate, chunks) {
  let size = 0;
  for await (const chunk of chunks) {
    fs.appendFileSync(`${gate}/response`, chunk);
    size += chunk.length;
    while (size > PAUSE_AFTER_BYTES && !fs.existsSync(`${gate}/1`)) await sleep(20);
    yield chunk;
  }
}

const noteProgress = (gate, { progress }) => fs.appendFileSync(`${gate}/events`, `progress:${progress}\n`);

class LongCall extends Conversation {
  constructor(gate) {
    super(0);
    this.gate = gate;
    const plainFetch = this.fetch;
    this.fetch = async (url, options) => {
      const response = await plainFetch(url, options);
      if (!options.body?.includes('"flood"')) return response;
      return new Response(ReadableStream.from(record(gate, response.body)), response);
    };
  }

  async hold(client, callTool) {
    const options = { onprogress: (params) => noteProgress(this.gate, params), resetTimeoutOnProgress: true };
    this.result = await callTool({ name: "flood", arguments: { gate: this.gate } }, options);
  }
}

async function printResultOfLongCall(session) {
  const [url, gate] = process.argv.slice(2);
  const call = new LongCall(gate);
  await session(new URL(url), call);
  console.log(JSON.stringify({ protocol: call.transcript.protocol, text: call.result.content[0].text }));
}

module.exports = { record, noteProgress, printResultOfLongCall };

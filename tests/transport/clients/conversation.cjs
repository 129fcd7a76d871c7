// One session as both TypeScript clients hold it. It yields the same transcript as conversation.py.

const PATIENCE = 10_000; // milliseconds for a session, so that a lost message fails it instead of hanging it

class Conversation {
  transcript = { results: [], questions: [], progress: [], changes: [], replicas: [] };
  streamOpen = Promise.withResolvers();
  lastChange = Promise.withResolvers();

  constructor(seat) {
    this.seat = seat;
    this.uri = `seats://${seat}`;
  }

  fetch = async (url, options) => {
    const response = await fetch(url, options);
    this.transcript.replicas.push(response.headers.get("x-replica"));
    if (options.method === "GET" && response.ok) this.streamOpen.resolve();
    return response;
  };

  onQuestion = async ({ params }) => {
    this.transcript.questions.push(params.message);
    return { action: "accept", content: { name: `guest ${this.seat}` } };
  };

  onProgress = ({ progress, total, message }) => this.transcript.progress.push([progress, total, message]);

  onNotification = async ({ method, params }) => {
    this.transcript.changes.push([method, params?.uri ?? null]);
    if (method === "notifications/resources/list_changed") this.lastChange.resolve();
  };

  // `callTool(params, options)` is passed in because the two clients take the options in different places.
  async hold(client, callTool) {
    const call = async (name, args, options) => {
      const result = await callTool({ name, arguments: args }, options);
      this.transcript.results.push(result.structuredContent ?? result);
    };
    client.fallbackNotificationHandler = this.onNotification;
    client.onerror = (error) => (this.transcript.errors ??= []).push(String(error));
    this.transcript.tools = (await client.listTools()).tools.map((tool) => tool.name);
    await call("add", { a: this.seat, b: 100 });
    await call("book", { seat: this.seat });
    await call("climb", { steps: 3 }, { onprogress: this.onProgress });
    await call("announce", { seat: this.seat });
    await this.lastChange.promise;
    this.transcript.resource = (await client.readResource({ uri: this.uri })).contents[0].text;
    client.onerror = undefined; // closing aborts the client's own streams, which it reports as errors
  }
}

exports.Conversation = Conversation;

// Sessions go one after another, since a list change reaches every session that is open.
exports.printTranscripts = async (session) => {
  const [url, count] = process.argv.slice(2);
  const transcripts = [];
  for (let seat = 0; seat < Number(count); seat++) {
    const talk = new Conversation(seat);
    const timer = setTimeout(() => {
      throw new Error(`Session ${seat} stalled after ${JSON.stringify(talk.transcript)}`);
    }, PATIENCE);
    await session(new URL(url), talk);
    clearTimeout(timer);
    transcripts.push(talk.transcript);
  }
  console.log(JSON.stringify(transcripts));
};

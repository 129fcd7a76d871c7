// The second argument of a TypeScript driver is a number of sessions to hold, or the gate of one long call.
const { printTranscripts } = require("./conversation.cjs");
const { printResultOfLongCall } = require("./long_call.cjs");

exports.drive = /^\d+$/.test(process.argv[3]) ? printTranscripts : printResultOfLongCall;

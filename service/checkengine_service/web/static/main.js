// Starts the page's parts, and loads what they show whenever the service comes back.

import { call } from "./api.js";
import { configureChat, startChat } from "./chat.js";
import { startConnection } from "./connection.js";
import { ignoreDoubleClicks } from "./dom.js";
import { loadEvents, startEvents } from "./events.js";
import { showQuality } from "./quality.js";
import { startTranscript } from "./transcript.js";

async function loadProbe(signal) {
  const probe = await call("GET", "probe", undefined, signal);
  configureChat(probe);
  showQuality(probe);
}

ignoreDoubleClicks();
startChat({ loadProbe, loadEvents });
startTranscript();
startEvents();
await startConnection({ loadProbe, loadEvents });

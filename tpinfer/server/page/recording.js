// Search and chapters for the video in view.

import { events } from "./api.js";
import { byId } from "./dom.js";
import * as files from "./files.js";
import { speechOptions } from "./settings.js";
import * as viewer from "./viewer.js";

let stopper = null;

export function stop() {
  stopper?.abort();
}

export function find(query) {
  return run("match", `Matches for “${query}”`, "v1/find", { query }, ({ matches }) => ({
    spans: matches.map((match) => ({ ...match, text: `${Math.round(100 * match.score)}% sure` })),
    text: matches.length ? "" : "Nothing matches.",
  }));
}

export function makeChapters() {
  return run("chapter", "Chapters", "v1/timeline", {}, ({ chapters, summary }) => ({
    spans: chapters.map((chapter) => ({ ...chapter, text: chapter.title })),
    text: summary,
  }));
}

/** One task runs at a time, so a new one ends the last. */
async function run(kind, title, route, fields, toFindings) {
  const video = viewer.current;
  stop();
  const { signal } = (stopper = new AbortController());
  showProgress({ label: "Starting" });
  try {
    await files.renew(signal);
    for await (const event of events(route, { video: video.id, ...speechOptions(video), ...fields }, signal)) {
      if (event.progress) showProgress(event.progress);
      else viewer.setFindings(video, kind, { title, ...toFindings(event) });
    }
  } catch (error) {
    if (!signal.aborted) viewer.setFindings(video, kind, { title, text: error.message, isFailure: true });
  } finally {
    if (stopper.signal === signal) byId("task").hidden = true;
  }
}

function showProgress({ label, done, total }) {
  byId("task").hidden = false;
  byId("task-label").textContent = total ? `${label}: ${done} of ${total}` : `${label}…`;
  if (total) Object.assign(byId("task-progress"), { max: total, value: done });
  else byId("task-progress").removeAttribute("value");
}

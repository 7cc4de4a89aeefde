// The files that the user has added. Each is an item: its File, its upload, and what the server has found in it.

import { call, getJson, upload } from "./api.js";
import { button, byId, clock, element, plural, showError } from "./dom.js";
import * as viewer from "./viewer.js";

const SUBTITLES = /\.(srt|vtt|ass|ssa)$/i;
/** Every item of this conversation, and those of them that wait for the next question. */
let items = [];
let waiting = [];

export function add(files) {
  showError(null);
  for (const file of files) {
    const item = { file, kind: SUBTITLES.test(file.name) ? "subtitles" : null, stopper: new AbortController() };
    items.push(item);
    waiting.push(item);
    item.chip = chipFor(item);
    item.ready = send(item).catch((error) => {
      if (!item.stopper.signal.aborted) showError(error);
      remove(item);
    });
  }
  showWaiting();
}

async function send(item) {
  const progress = item.chip.querySelector("progress");
  item.id = await upload(item.file, (share) => (progress.value = share), item.stopper.signal);
  progress.removeAttribute("value");
  if (item.kind !== "subtitles") Object.assign(item, await getJson(`v1/files/${item.id}/media`));
  item.stopper.signal.throwIfAborted();
  progress.replaceWith(...factsOf(item));
  if (item.kind !== "subtitles") viewer.add(item);
}

function chipFor(item) {
  const name = item.file.name;
  const progress = element("progress", { max: 1, value: 0, ariaLabel: `Sending ${name}` });
  const remover = button({ ariaLabel: `Remove ${name}`, onclick: () => (remove(item), byId("question").focus()) }, "✕");
  return element("li", {}, element("span", { className: "name" }, name), progress, remover);
}

function factsOf(item) {
  const hint = (text) => element("span", { className: "hint" }, text);
  if (item.kind === "video") return [hint(clock(item.duration))];
  if (item.kind === "subtitles") return [hint("subtitles")];
  if (item.kind === "image") return [hint(`${item.width}×${item.height}`)];
  const oninput = (event) => (item.chosenPages = event.target.value.trim());
  return [hint(plural(item.pages, "page")), element("input", { placeholder: "all, or 1-3", ariaLabel: "Pages", oninput })];
}

function showWaiting() {
  byId("attachments").replaceChildren(...waiting.map((item) => item.chip));
}

function remove(item) {
  item.stopper.abort();
  items = items.filter((other) => other !== item);
  waiting = waiting.filter((other) => other !== item);
  if (item.id) call(`v1/files/${item.id}`, { method: "DELETE" }).catch(() => {}); // it expires anyway
  viewer.remove(item);
  showWaiting();
}

export function removeAll() {
  items.forEach(remove);
}

export function hasWaiting() {
  return waiting.length > 0;
}

/** Resolves to the waiting items once they are on the server. It fails if one of them has not got there. */
export async function takeWaiting(signal) {
  const taken = [...waiting];
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
  await Promise.race([Promise.all(taken.map((item) => item.ready)), stopped]);
  signal.throwIfAborted();
  if (taken.some((item) => !items.includes(item))) throw new Error(`${byId("error").textContent} The question was not sent.`);
  if (taken.some((item) => item.kind === "subtitles") && !items.some((item) => item.kind === "video")) {
    throw new Error("Subtitles need a video. Add one, or remove them.");
  }
  waiting = waiting.filter((item) => !taken.includes(item));
  showWaiting();
  return taken;
}

export function putBack(taken) {
  waiting = [...taken.filter((item) => items.includes(item)), ...waiting];
  showWaiting();
}

/** Returns the subtitles for a video. A file goes with the video whose name it shares, or else with the nearest. */
export function subtitlesOf(video) {
  const videos = items.filter((item) => item.kind === "video");
  const stem = (item) => item.file.name.replace(/\.[^.]*$/, "");
  const ownerOf = (subtitles) =>
    videos.findLast((other) => subtitles.file.name.startsWith(`${stem(other)}.`)) ??
    videos.findLast((other) => items.indexOf(other) < items.indexOf(subtitles)) ??
    videos[0];
  return items.findLast((item) => item.kind === "subtitles" && ownerOf(item) === video);
}

/** Sends again whatever the server no longer has, as after a restart. */
export async function renew(signal) {
  if (!items.length) return;
  const kept = new Set((await getJson("v1/files")).data.map((card) => card.id));
  for (const item of items.filter((item) => item.id && !kept.has(item.id))) {
    item.id = await upload(item.file, () => {}, signal);
  }
}

// The conversation: sending a question, and showing its answer as it streams.

import { events } from "./api.js";
import { button, byId, element, plural, showError } from "./dom.js";
import * as files from "./files.js";
import { markdown } from "./markdown.js";
import * as settings from "./settings.js";
import * as viewer from "./viewer.js";

/** As in 1:02:03, 2:03.5, "12.5 seconds" or "12s". */
const TIME = /(?<![\w:.])(?:(?<clock>(?:\d{1,3}:)?\d{1,3}:[0-5]\d(?:\.\d+)?)(?![\d:]| ?[ap]\.?m\b)|(?<seconds>\d+(?:\.\d+)?) ?(?:seconds?|secs?|s)\b)/gi;
const [list, question] = ["turns", "question"].map(byId);

/** Each has a `role` and a `text`, and the user's have `items`. */
let turns = [];
let stopper = null;
/** A follow-up brings the notes on the same files again. */
const notesSaid = new Set();

export function stop() {
  stopper?.abort();
}

export function clear() {
  stop();
  turns = [];
  notesSaid.clear();
  list.replaceChildren();
}

export async function send() {
  if (stopper || !(question.value.trim() || files.hasWaiting())) return;
  const { signal } = (stopper = new AbortController());
  showError(null);
  showBusy(true);
  try {
    await settings.loadModel();
    await files.renew(signal);
    const items = await files.takeWaiting(signal);
    await answer({ role: "user", text: question.value, items }, signal);
  } catch (error) {
    if (!signal.aborted) showError(error);
  } finally {
    stopper = null;
    showBusy(false);
  }
}

function showBusy(isBusy) {
  if ([byId("send"), byId("stop")].includes(document.activeElement)) question.focus();
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

async function answer(asked, signal) {
  const conversation = turns;
  const shown = [...turns, asked].flatMap((turn) => turn.items ?? []).filter((item) => item.kind !== "subtitles");
  const names = asked.items.map((item) => element("span", { className: "file" }, item.file.name));
  const bubble = element("div", { className: "turn user" }, ...names, asked.text.trim());
  const view = new AnswerView(shown);
  question.value = "";
  list.append(bubble, view.root);
  list.scrollTop = list.scrollHeight;
  try {
    for await (const event of events("v1/chat/completions", settings.requestFor([...turns, asked].map(toMessage)), signal)) {
      view.take(event);
    }
  } finally {
    if (view.result || view.text) {
      view.finish();
      conversation.push(asked, { role: "assistant", text: view.text });
    } else if (conversation === turns) {
      // Nothing came, so the question goes back to where it was typed.
      bubble.remove();
      view.root.remove();
      question.value = [asked.text, question.value].filter(Boolean).join("\n");
      files.putBack(asked.items);
    }
  }
}

function toMessage({ role, text, items }) {
  if (!items) return { role, content: text };
  const parts = items.filter((item) => item.kind !== "subtitles").map(settings.partFor);
  return { role, content: [...parts, text.trim() ? { type: "text", text: text.trim() } : { type: "describe" }] };
}

class AnswerView {
  text = "";
  reasoning = "";
  result = null;
  notes = new Set();

  /** `shown` has the items in the conversation so far. */
  constructor(shown) {
    this.shown = shown;
    this.thoughts = element("div");
    this.folded = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.thoughts);
    this.body = element("div", { className: "answer" });
    this.footer = element("p", { className: "hint" }, shown.length ? "Looking…" : "Reading…");
    this.root = element("div", { className: "turn assistant" }, this.folded, this.body, this.footer);
  }

  take(event) {
    const delta = event.choices?.[0]?.delta ?? {};
    this.text += delta.content ?? "";
    this.reasoning += delta.reasoning ?? "";
    this.result = event.result ?? this.result;
    for (const note of event.notes?.filter((note) => !notesSaid.has(note)) ?? []) this.notes.add(note);
    this.footer.textContent = this.text ? "" : this.reasoning ? "Thinking…" : this.footer.textContent;
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw(more = []) {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 80;
    this.folded.hidden = !this.reasoning;
    this.thoughts.textContent = this.reasoning;
    if (this.drawn !== this.text) this.body.replaceChildren(...markdown(this.text, (text) => this.withTimeLinks(text)));
    this.drawn = this.text;
    this.footer.before(...more);
    if (isAtEnd) list.scrollTop = list.scrollHeight;
  }

  withTimeLinks(text) {
    const video = this.shown.findLast((item) => item.kind === "video");
    const nodes = [];
    let done = 0;
    for (const found of video ? text.matchAll(TIME) : []) {
      const seconds = (found.groups.clock ?? found.groups.seconds).split(":").reduce((sum, part) => 60 * sum + Number(part), 0);
      if (seconds > video.duration + 1) continue;
      nodes.push(text.slice(done, found.index), viewer.timeLink(video, Math.min(seconds, video.duration), found[0]));
      done = found.index + found[0].length;
    }
    return [...nodes, text.slice(done)];
  }

  finish() {
    const more = this.result ? this.showMedia(this.result) : [];
    this.notes.forEach((note) => notesSaid.add(note));
    if (this.notes.size) {
      const summary = element("summary", {}, plural(this.notes.size, "note"));
      const open = [...this.notes].some((note) => note.startsWith("warning"));
      more.push(element("details", { open }, summary, element("div", {}, [...this.notes].join("\n"))));
    }
    this.footer.textContent = this.result ? speedOf(this.result) : "Stopped before the end.";
    byId("announcement").textContent = this.text;
    this.draw(more);
  }

  /** Shows what the model saw and where it pointed. Returns a button that brings the boxes back. */
  showMedia({ media, boxes }) {
    const owners = ownersOf(media, this.shown);
    const placed = (boxes ?? []).map((box) => {
      const { width, height, page, frame_times: times } = media[box.media];
      const where = times ? (box.time ?? times[Math.floor(times.length / 2)]) : (page ?? 1);
      return { ...box, width, height, where, item: owners[box.media] };
    });
    const showBoxes = () => this.shown.forEach((item) => viewer.setBoxes(item, placed.filter((box) => box.item === item)));
    this.shown.forEach((item) => viewer.setShown(item, media.filter((_, index) => owners[index] === item)));
    showBoxes();
    return placed.length ? [button({ onclick: showBoxes }, `Show ${plural(placed.length, "mark")}`)] : [];
  }
}

/** Returns the item of each entry of a result's `media`. A document has an entry for each page, and none twice. */
function ownersOf(media, items) {
  let index = -1;
  let pages = new Set();
  return media.map(({ path, page }, at) => {
    const goesOn = page && pages.size && !pages.has(page) && path === media[at - 1].path;
    if (!goesOn) [index, pages] = [index + 1, new Set()];
    if (page) pages.add(page);
    return items[index];
  });
}

function speedOf({ prompt_tokens, cached_tokens, token_ids, seconds, finish_reason }) {
  const reused = cached_tokens ? ` (${cached_tokens.toLocaleString("en")} reused)` : "";
  const rate = token_ids.length > 1 ? ` at ${((token_ids.length - 1) / seconds.decode).toFixed(1)} a second` : "";
  const cutOff = finish_reason === "length" ? " The answer was cut off at its limit." : "";
  const read = `Read ${plural(prompt_tokens, "token")}${reused} in ${seconds.first_token.toFixed(1)} s`;
  return `${read}, and wrote ${plural(token_ids.length, "token")}${rate}.${cutOff}`;
}

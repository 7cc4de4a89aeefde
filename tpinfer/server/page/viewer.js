// The player, and all that is drawn on it: boxes, marks on its timeline, and the strip of what the model saw.

import { loadFrame } from "./api.js";
import { button, byId, clock, element, plural, showError } from "./dom.js";

const COLOURS = ["#ff4d6d", "#38b6ff", "#2fd68a", "#ffb454", "#c58bff", "#2ee6e0"];
/** A box that has a time is drawn for so many seconds around it. */
const BOX_SECONDS = 0.6;
const STILL_WIDTH = 1600;
const STRIP_HEIGHT = 144;
const [player, still, position] = ["player", "still", "position"].map(byId);

let items = [];
/** The item in view, and its time or its page. */
export let current = null;
let place = 0;
/** If set, the still is at the size that the model was shown. */
let shownSize = null;
let loadingStill = new AbortController();
let loadingStrip = new AbortController();

export function add(item) {
  items.push(item);
  show(item);
}

export function remove(item) {
  items = items.filter((other) => other !== item);
  URL.revokeObjectURL(item.url);
  show(current === item ? items.at(-1) : current);
}

export function show(item) {
  const isNew = item !== current;
  current = item ?? null;
  byId("drop").hidden = Boolean(item);
  byId("viewer").hidden = !item;
  const tab = (other) => button({ ariaPressed: String(other === item), onclick: () => show(other) }, other.file.name);
  byId("tabs").replaceChildren(...items.map(tab));
  byId("tabs").hidden = items.length < 2;
  if (!isNew) return;
  player.removeAttribute("src");
  player.load();
  still.removeAttribute("src");
  if (!item) return;

  const isVideo = item.kind === "video";
  if (isVideo && !item.isUnplayable) player.src = item.url ??= URL.createObjectURL(item.file);
  byId("screen").style.aspectRatio = `${item.width} / ${item.height}`;
  byId("tools").hidden = !isVideo;
  byId("track").hidden = !isVideo && !(item.pages > 1);
  Object.assign(position, isVideo ? { min: 0, max: item.duration, step: "any" } : { min: 1, max: item.pages ?? 1, step: 1 });
  showStrip();
  showFindings();
  seek(item, isVideo ? 0 : 1);
}

/** Goes to a time in a video, or to a page. */
export function seek(item, where, size = null) {
  if (!items.includes(item)) return;
  if (item !== current) show(item);
  place = where;
  shownSize = size;
  const plays = item.kind === "video" && !item.isUnplayable;
  if (plays) player.currentTime = where;
  if (size) player.pause();
  player.hidden = !plays || Boolean(size);
  still.hidden = !player.hidden;
  byId("unplayable").hidden = !item.isUnplayable;
  loadingStill.abort();
  loadingStill = new AbortController();
  if (!still.hidden) {
    const query = { ...placeQuery(item, where), ...(size ?? { width: STILL_WIDTH }) };
    loadFrame(still, item.id, query, loadingStill.signal).catch(report);
  }
  showPlace();
}

function placeQuery(item, where) {
  return item.kind === "video" ? { time: where } : { page: where };
}

function report(error) {
  if (error.name !== "AbortError") showError(error);
}

function showPlace() {
  position.value = place;
  const where = current.kind === "video" ? `${clock(place)} / ${clock(current.duration)}` : `Page ${place} of ${current.pages}`;
  position.ariaValueText = where;
  byId("clock").textContent = shownSize ? `${where}, as seen` : where;
  const cell = current.cells?.findLast((cell) => cell.where <= place + 1e-3);
  for (const other of current.cells ?? []) other.button.ariaCurrent = String(other === cell);
  drawBoxes();
}

// What the model saw

/** `entries` are the item's part of a result's `media`. */
export function setShown(item, entries) {
  if (JSON.stringify(entries) === JSON.stringify(item.entries)) return;
  item.entries = entries;
  if (item === current) showStrip();
}

function showStrip() {
  const item = current;
  loadingStrip.abort();
  const { signal } = (loadingStrip = new AbortController());
  byId("shown").hidden = !item.entries;
  if (!item.entries) return;

  // A long video has hundreds of frames, so each is fetched only when it scrolls into view, one after another.
  let queue = Promise.resolve();
  const load = ({ image, where, size }) => {
    const shrink = Math.min(1, STRIP_HEIGHT / size.height);
    const [width, height] = [size.width, size.height].map((side) => Math.ceil(side * shrink));
    queue = queue.then(() => loadFrame(image, item.id, { ...placeQuery(item, where), width, height }, signal)).catch(report);
  };
  const watcher = new IntersectionObserver((changes) => {
    for (const { target } of changes.filter((change) => change.isIntersecting)) {
      watcher.unobserve(target);
      load(item.cells.find((cell) => cell.button === target));
    }
  });
  signal.addEventListener("abort", () => watcher.disconnect());
  item.cells = item.entries.flatMap((entry) => (entry.frame_times ?? [entry.page ?? 1]).map((where) => cellFor(item, entry, where)));
  item.cells.forEach((cell, index) => {
    cell.button.tabIndex = index ? -1 : 0; // the arrow keys go along the strip
    watcher.observe(cell.button);
  });
  byId("strip").replaceChildren(...item.cells.map((cell) => cell.button));

  const [{ shown_width: width, shown_height: height, transcript }] = item.entries;
  const count = plural(item.cells.length, { video: "frame", document: "page", image: "picture" }[item.kind]);
  const tokens = plural(item.entries.reduce((sum, entry) => sum + entry.tokens, 0), "token");
  const lines = transcript ? `, with ${plural(transcript.length, "line")} of speech` : "";
  byId("shown-facts").textContent = `${count} at ${width}×${height}, ${tokens}${lines}`;
}

function cellFor(item, entry, where) {
  const size = { width: entry.shown_width, height: entry.shown_height };
  const label = { video: `${clock(where)}.${Math.floor((where % 1) * 10 + 1e-6)}`, document: `Page ${where}`, image: "As seen" }[item.kind];
  const image = element("img", { alt: "", width: Math.round((72 * size.width) / size.height) });
  // A second press goes back from the model's view to the file itself.
  const onclick = () => seek(item, where, shownSize && place === where ? null : size);
  return { where, size, image, button: button({ onclick, title: "Show it as the model saw it" }, image, label) };
}

// Boxes

/** Each box has its `where`, and the `width` and `height` of the picture that it is on. */
export function setBoxes(item, boxes) {
  item.boxes = boxes;
  if (boxes.length) seek(item, boxes[0].where);
  else if (item === current) drawBoxes();
}

function drawBoxes() {
  const shape = (tag, attributes, text = "") => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    made.textContent = text;
    return made;
  };
  const all = current.boxes ?? [];
  const labels = [...new Set(all.map((box) => box.label))];
  const overlay = byId("overlay");
  overlay.replaceChildren();
  for (const { label, box, point, width, height } of all.filter((box) => Math.abs(box.where - place) <= BOX_SECONDS)) {
    overlay.setAttribute("viewBox", `0 0 ${width} ${height}`);
    const pixel = Math.max(width / overlay.clientWidth, height / overlay.clientHeight); // of the screen, in the picture's
    const color = COLOURS[labels.indexOf(label) % COLOURS.length];
    const [x, y] = box ?? point;
    overlay.append(
      box
        ? shape("rect", { color, x, y, width: box[2] - x, height: box[3] - y })
        : shape("circle", { color, cx: x, cy: y, r: 6 * pixel }),
      shape("text", { x: x + 8 * pixel, y: y + 18 * pixel, "font-size": 14 * pixel }, label ?? ""),
    );
  }
}

// Matches and chapters

export function timeLink(item, seconds, text) {
  return button({ className: "time", title: `Go to ${clock(seconds)}`, onclick: () => seek(item, seconds) }, text);
}

/** `kind` is "match" or "chapter". Each span has a `start`, an `end` and a `text`. */
export function setFindings(item, kind, findings) {
  item.findings = { ...item.findings, [kind]: findings };
  if (item === current) showFindings();
}

function showFindings() {
  const item = current;
  const marks = [];
  const sections = [];
  for (const kind of ["chapter", "match"].filter((kind) => item.findings?.[kind])) {
    const { title, spans = [], text, isFailure } = item.findings[kind];
    const rows = spans.map(({ start, end, text }) => {
      const mark = button({ className: kind, tabIndex: -1, title: `${clock(start)} ${text}`, onclick: () => seek(item, start) });
      mark.style.left = `${(100 * start) / item.duration}%`;
      mark.style.width = `${(100 * (end - start)) / item.duration}%`;
      marks.push(mark);
      return element("li", {}, element("span", {}, timeLink(item, start, `${clock(start)} – ${clock(end)}`)), text);
    });
    const words = text ? [element("p", { className: isFailure ? "failure" : "" }, text)] : [];
    sections.unshift(element("div", {}, element("h2", {}, title), ...words, element("ol", {}, ...rows)));
  }
  byId("marks").replaceChildren(...marks);
  byId("findings").replaceChildren(...sections);
}

function giveUpPlaying() {
  if (current?.kind !== "video" || !player.getAttribute("src")) return;
  current.isUnplayable = true;
  seek(current, place);
}

player.onerror = giveUpPlaying;
player.onloadedmetadata = () => player.videoWidth || giveUpPlaying(); // it may know the sound's codec alone
player.ontimeupdate = () => {
  if (player.hidden || !current) return;
  place = player.currentTime;
  showPlace();
};
position.oninput = () => seek(current, position.valueAsNumber);
byId("strip").onkeydown = (event) => {
  ({ ArrowLeft: event.target.previousSibling, ArrowRight: event.target.nextSibling })[event.key]?.focus();
};
new ResizeObserver(() => current && drawBoxes()).observe(byId("screen"));

// The settings, as the fields of a request.

import { getJson } from "./api.js";
import { byId } from "./dom.js";
import { subtitlesOf } from "./files.js";

const COARSE_VIDEO_TOKENS = 2048;
const COARSE_PICTURE_PIXELS = 640 * 640;
const SHARP_VIDEO_TOKENS = 64000;
const SHARP_PICTURE_PIXELS = 1024 * 1024;
const fields = byId("settings").querySelector("form").elements;
let model = null;

export async function loadModel() {
  if (model) return;
  [model] = (await getJson("v1/models")).data;
  byId("model").textContent = model.id;
  byId("thinking").hidden = !model.capabilities.thinking;
  byId("no-speech").hidden = model.capabilities.speech;
  fields.speech.querySelector("[value=transcribe]").disabled = !model.capabilities.speech;
}

/** Returns what a video's part, or a search of it, says about its speech. */
export function speechOptions(video) {
  const speech = fields.speech.value;
  return { subtitles: subtitlesOf(video)?.id ?? (speech ? "auto" : undefined), transcribe: speech === "transcribe" || undefined };
}

/** Returns the part of a message that shows the item. */
export function partFor(item) {
  const sharpness = fields.sharpness.value;
  const part = { type: "file", file: { file_id: item.id } };
  if (item.kind !== "video") {
    const pixels = { low: { max_pixels: COARSE_PICTURE_PIXELS }, high: { min_pixels: SHARP_PICTURE_PIXELS } }[sharpness];
    return { ...part, ...pixels, pages: item.chosenPages || undefined };
  }
  // A fixed budget leaves room for follow-ups, and lets them find the same frames in the server's cache.
  const sharp = Math.min(SHARP_VIDEO_TOKENS, Math.floor(0.7 * model.max_model_len));
  const budget = { low: COARSE_VIDEO_TOKENS, high: sharp }[sharpness];
  return { ...part, ...speechOptions(item), video_tokens: budget, frame_selection: fields.frames.value || undefined };
}

export function requestFor(messages) {
  const system = fields.system.value.trim();
  const thinking = fields.thinking.value;
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined,
    return_result: true,
  };
}

// The Markdown that models write, as elements. HTML stays text, and a picture becomes a link, so nothing is fetched.

import { element } from "./dom.js";

const INLINE = new RegExp(
  [
    /`(?<code>[^`]+)`/,
    /\*\*(?<strong>\S.{0,2000}?)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?<emphasis>[^\s*_][^*_]{0,2000}?)\k<mark>(?![\w*])/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<address>https?:\/\/[^\s()]{1,2000})\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const ITEM = /^(?<indent>\s*)(?<marker>[-*+]|\d{1,9}[.)])\s+/;
const HEADING = /^(#{1,6})\s+(.*)/;
const FENCE = /^\s*```/;
const RULE = /^\s*([-*_])\1{2,}\s*$/;
const TABLE_RULE = /^[\s:|-]*-[\s:|-]*$/;
const DEEPEST = 8;

/** `plain` turns a run of ordinary text into nodes, and is where times become links. */
export function markdown(text, plain, depth = 0) {
  if (depth > DEEPEST) return [text];
  const lines = text.split("\n");
  const takeWhile = (belongs) => {
    const end = lines.findIndex((line) => !belongs(line));
    return lines.splice(0, end < 0 ? lines.length : end);
  };
  const nested = (some) => markdown(some.join("\n"), plain, depth + 1);
  const blocks = [];
  while (lines.length) {
    const [line, next] = lines;
    if (!line.trim()) {
      lines.shift();
    } else if (FENCE.test(line)) {
      lines.shift();
      blocks.push(element("pre", {}, takeWhile((line) => !FENCE.test(line)).join("\n")));
      lines.shift();
    } else if (HEADING.test(line)) {
      const [, marks, title] = HEADING.exec(lines.shift());
      blocks.push(element(marks.length < 3 ? "h3" : "h4", {}, ...inline(title, plain)));
    } else if (RULE.test(line)) {
      lines.shift();
      blocks.push(element("hr"));
    } else if (line.startsWith(">")) {
      const quoted = takeWhile((line) => line.startsWith(">")).map((line) => line.replace(/^> ?/, ""));
      blocks.push(element("blockquote", {}, ...nested(quoted)));
    } else if (ITEM.test(line)) {
      blocks.push(list(takeWhile((line) => ITEM.test(line) || /^\s|^$/.test(line)), nested));
    } else if (line.includes("|") && next?.includes("|") && TABLE_RULE.test(next.slice(0, 500))) {
      blocks.push(table(takeWhile((line) => line.includes("|")), plain));
    } else {
      const startsBlock = (line) => !line.trim() || /^[>|]/.test(line) || [ITEM, HEADING, FENCE].some((kind) => kind.test(line));
      const paragraph = [lines.shift(), ...takeWhile((line) => !startsBlock(line))];
      const nodes = paragraph.flatMap((line, index) => [...(index ? [element("br")] : []), ...inline(line, plain)]);
      blocks.push(element("p", {}, ...nodes));
    }
  }
  return blocks;
}

function list(lines, nested) {
  const { indent, marker } = ITEM.exec(lines[0]).groups;
  const items = [];
  for (const line of lines) {
    const found = ITEM.exec(line);
    if (found && found.groups.indent.length <= indent.length) items.push([line.slice(found[0].length)]);
    else items.at(-1).push(line.replace(/^ {1,3}/, ""));
  }
  const start = parseInt(marker);
  const children = items.map((item) => element("li", {}, ...nested(item)));
  return Number.isNaN(start) ? element("ul", {}, ...children) : element("ol", { start }, ...children);
}

function table([header, , ...rows], plain) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split("|");
    return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim(), plain))));
  };
  return element("table", {}, row(header, "th"), ...rows.map((line) => row(line, "td")));
}

function inline(text, plain) {
  const nodes = [];
  let done = 0;
  for (const found of text.matchAll(INLINE)) {
    const { code, strong, emphasis, label, address } = found.groups;
    nodes.push(...plain(text.slice(done, found.index)));
    if (code) nodes.push(element("code", {}, code));
    else if (strong) nodes.push(element("strong", {}, ...inline(strong, plain)));
    else if (emphasis) nodes.push(element("em", {}, ...inline(emphasis, plain)));
    else nodes.push(element("a", { href: address, title: address, target: "_blank", rel: "noreferrer" }, label || address));
    done = found.index + found[0].length;
  }
  return [...nodes, ...plain(text.slice(done))];
}

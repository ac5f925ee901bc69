// Elements and numbers. Text from the report only ever becomes a text node.

const $ = (selector) => document.querySelector(selector);

function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child !== null && child !== undefined));
  return element;
}

const GLYPHS = { pass: "✓", diverged: "✕", waived: "~", inconclusive: "?", skipped: "–" };
const statusText = (status) => `${GLYPHS[status]} ${status}`;
const statusLabel = (status) => h("span", { className: `status ${status}` }, statusText(status));
const note = (...children) => h("p", { className: "note" }, ...children);
const link = (text, onclick, className = "") => h("button", { className, onclick }, text);
const factItems = (facts) =>
  facts.flatMap(([label, text]) => [h("dt", {}, label), h("dd", { className: label }, text)]);

// A title that starts with > marks a column of numbers. A row is {cells, className, current, open}.
function table(titles, rows) {
  const align = (i) => ({ className: titles[i].startsWith(">") ? "number" : "" });
  const line = ({ cells, className = "", current = false, open = null }) =>
    h("tr", { className: `${className} ${open ? "opens" : ""}`, onclick: open, ariaCurrent: String(current) },
      cells.map((cell, i) => h("td", align(i), cell)));
  return h("table", {},
    h("thead", {}, h("tr", {}, titles.map((title, i) => h("th", { ...align(i), scope: "col" }, title.replace(/^>/, ""))))),
    h("tbody", {}, rows.map(line)));
}

function digits(value) {
  if (value === null) return "";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : "∞";
  const plain = value === 0 || (value >= 1e-3 && value < 1e5);
  return plain ? String(Number(value.toPrecision(3))) : value.toExponential(2).replace(/\.?0*e\+?/, "e");
}

function cosineText(gap) {
  if (!Number.isFinite(gap) || gap === 0) return digits(1 - gap);
  return gap < 1e-4 ? `1 − ${gap.toExponential(0)}` : (1 - gap).toFixed(2 - Math.floor(Math.log10(gap)));
}

const span = (noun, first, end) => (end - first === 1 ? `${noun} ${first}` : `${noun}s ${first} to ${end - 1}`);
const momentText = (moment) => `step ${moment.step} (${moment.during})`;

// A 2D context in CSS pixels, for a canvas that is in the document.
function surface(canvas, height) {
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${getComputedStyle(document.body).fontFamily}`;
  pen.textBaseline = "middle";
  const box = (fill, x, y, w, high) => {
    pen.fillStyle = fill;
    pen.fillRect(x, y, w, high);
  };
  const write = (text, x, y, align, fill = colours.quiet) => {
    pen.fillStyle = fill;
    pen.textAlign = align;
    pen.fillText(text, x, y);
  };
  return { pen, width, box, write };
}

// The whole numbers below `count`, at a round spacing that leaves `room` pixels between them.
function ticks(count, pixelsEach, room) {
  let spacing = 1;
  for (let i = 0; spacing * pixelsEach < room && spacing < count; i++) spacing *= [2, 2.5, 2][i % 3];
  return Array.from({ length: Math.ceil(count / spacing) }, (_, i) => i * spacing);
}


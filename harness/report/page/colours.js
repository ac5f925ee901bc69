// Scales of colour. Lightness rises or falls with the value, so they also read in grey.

const colours = {};

function readColours() {
  const style = getComputedStyle(document.documentElement);
  const all = "card inset line ink quiet link diverged calm tense over far little some much waived hatch mark";
  for (const name of all.split(" ")) colours[name] = style.getPropertyValue(`--${name}`).trim();
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// NaN takes the last stop.
function blend(stops, share) {
  const at = (Number.isNaN(share) ? 1 : clamp(share, 0, 1)) * (stops.length - 1);
  const low = Math.min(Math.floor(at), stops.length - 2);
  const channel = (stop, i) => parseInt(colours[stops[stop]].substr(1 + 2 * i, 2), 16);
  const mixed = [0, 1, 2].map((i) => Math.round(channel(low, i) + (channel(low + 1, i) - channel(low, i)) * (at - low)));
  return `rgb(${mixed})`;
}

const PASSING = ["calm", "tense"];
const FAILING = ["over", "far"];
const SPREAD = ["little", "some", "much"];
const DECADES_OVER = 2; // from the alarm to the far end of FAILING

function scoreColour(score, alarm, over = !(score <= alarm), decades = DECADES_OVER) {
  return over ? blend(FAILING, Math.log10(score / alarm) / decades) : blend(PASSING, score / alarm);
}

const spreadColour = (error, low, high) => blend(SPREAD, Math.log(error / low) / Math.log(high / low));

function hatching(pen) {
  const tile = h("canvas", { width: 5, height: 5 }).getContext("2d");
  tile.fillStyle = colours.hatch;
  for (let i = 0; i < 5; i++) tile.fillRect(i, 4 - i, 1, 1);
  return pen.createPattern(tile.canvas, "repeat");
}

function swatch(stops, text = "") {
  const element = h("span", { className: `swatch ${stops.length > 1 ? "ramp" : ""}`, ariaHidden: "true" }, text);
  const shades = stops.map((stop) => `var(--${stop})`);
  element.style.background = stops.length > 1 ? `linear-gradient(90deg, ${shades})` : shades[0];
  return element;
}

const key = (...children) => h("span", {}, ...children);

function scoreKeys(alarm, glyph) {
  return [
    key("0", swatch(PASSING), `${alarm} (passes)`),
    key(`over ${alarm}`, swatch(FAILING, glyph), `${alarm * 10 ** DECADES_OVER} or more`),
  ];
}


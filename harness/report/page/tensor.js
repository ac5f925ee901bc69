// One layer's stages at one step, and one tensor in detail.

const GUTTER = 70; // for the labels to the left of a chart
// An error as large as its value scores about 1e7 in f32. Far more comes only of a value that has no noise, such as 0.
const FARTHEST = 1e10;

function showLayer(view, choose) {
  const s = scenarioAt(view.scenario);
  const moment = s.moments[view.moment];
  const mixer = report.mixers[view.row - 1];
  const rows = names.filter((name) => name.row === view.row && !(name.isAlias && s.find(view.moment, name) < 0)).map((name) => {
    const t = s.find(view.moment, name);
    if (t < 0) return { className: "untapped", cells: [h("span", { className: "name" }, name.stage), s.data.absent, "", "", "", "", ""] };
    const figure = (which) => digits(s.figure(t, which));
    return {
      className: s.status(t),
      current: name === view.name,
      open: () => choose({ name }, "#layer [aria-current=true] button"),
      cells: [link(name.stage, null, "name"), statusLabel(s.status(t)), figure("score"), figure("maxAbs"),
        figure("relativeL2"), cosineText(s.figure(t, "cosineGap")), figure("accumulated")],
    };
  });
  $("#layer").replaceChildren(
    h("div", { className: "heading" },
      h("h2", {}, rowName(view.row).replace(/^./, (c) => c.toUpperCase()), mixer ? ` (${mixer})` : ""),
      h("span", { className: "quiet" }, momentText(moment))),
    h("div", { className: "scroll" },
      table(["stage", "result", ">score", ">max abs", ">rel L2", ">cosine", ">accum."], rows)),
    note(moment.length ? `${moment.length} token${moment.length > 1 ? "s" : ""}` : ""));
}

function showTensor(view, choose) {
  const panel = $("#tensor");
  panel.hidden = !view.name;
  if (!view.name) return;
  const s = scenarioAt(view.scenario);
  const { name } = view;
  const ofName = (items) => items.filter((item) => item.name === name.index);
  const here = (item) => item.moment === view.moment;
  const [findings, details] = [ofName(s.data.findings), ofName(s.data.details)];
  const [finding, detail] = [findings.find(here), details.find(here)];
  const facts = finding?.facts ?? (name.formula ? [["formula", name.formula]] : []);
  const status = s.status(s.find(view.moment, name));
  const jump = ({ moment }) => link(`step ${s.moments[moment].step}`, () => choose({ moment, name }, "#tensor"));

  const [left, right] = [h("div", { className: "stack" }), h("div", { className: "stack" })];
  panel.replaceChildren(
    h("div", { className: "heading" },
      h("h2", { className: "name" }, name.full), statusLabel(status),
      h("span", { className: "quiet" }, momentText(s.moments[view.moment]))),
    h("dl", { hidden: facts.length === 0 }, factItems(facts)),
    h("div", { className: "columns" }, left, right));
  if (!finding && status === "diverged" && findings[0]?.moment !== undefined)
    left.append(note(`It first diverged at `, jump(findings[0]), `, with the cause ${findings[0].cause}.`));

  if (!detail) {
    const kept = details.slice(0, 6).flatMap((each, i) => [i ? ", " : "", jump(each)]);
    left.append(note("To stay small, the report has elements only for early divergences and for the worst step of a tensor. ",
      ...(kept.length ? ["For this one, see ", ...kept, "."] : [])));
  } else {
    if (detail.cache) drawCache(left, detail.cache);
    drawGrid(left, name, detail);
    if (detail.heads) drawHeads(left, detail);
    right.append(h("div", { id: "worst" }, h("h3", {}, "Worst elements"), worstElements(name, detail)));
  }
  const scores = s.moments.map((_, m) => {
    const t = s.find(m, name);
    return t < 0 ? null : s.figure(t, "score");
  });
  if (scores.length > 1)
    drawBars(detail?.heads || detail?.cache ? right : left, "Score at each step", "step", scores, (m) => s.moments[m].step, report.alarm, view.moment);
}

const UNIT = report.diff ? "× bound" : "× σ";
const rowNoun = (name) => (name.axis === "token" ? "position" : name.axis);

function chart(parent, title, description, height) {
  const canvas = h("canvas", { role: "img", ariaLabel: description });
  const block = h("div", {}, h("h3", {}, title), canvas);
  parent.append(block);
  return { block, canvas, ...surface(canvas, height) };
}

function drawGrid(parent, name, detail) {
  const [firstRow, rows, width] = detail.sizes;
  const [rowsPerBin, columnsPerBin] = detail.bins;
  const errors = valuesOf(detail.grid);
  const [down, across] = [Math.ceil(rows / rowsPerBin), Math.ceil(width / columnsPerBin)];
  const cellHeight = clamp(Math.floor(190 / down), 6, 26);
  const title = `Error by ${name.axis} and ${name.axis === "head" ? "element" : "channel"}`;
  const c = chart(parent, title, `${title}; the worst elements are listed in a table`, down * cellHeight + 18);
  const x = (bin) => GUTTER + Math.round((bin * (c.width - GUTTER)) / across);
  const largest = errors.reduce((a, b) => (Number.isFinite(b) ? Math.max(a, b) : a), 0) || 1;
  const decades = Math.max(DECADES_OVER, Math.ceil(Math.log10(Math.min(largest, FARTHEST) / report.alarm)));
  errors.forEach((error, i) => {
    const [row, bin] = [Math.floor(i / across), i % across];
    const place = [x(bin), row * cellHeight, x(bin + 1) - x(bin) - 1, cellHeight - 1];
    c.box(detail.inNoise ? scoreColour(error, report.alarm, !(error <= report.alarm), decades) : blend(SPREAD, error / largest), ...place);
    if (detail.inNoise && !(error <= report.alarm))
      c.box(colours.mark, place[0] + place[2] / 2 - 1, place[1] + place[3] / 2 - 1, 2, 2);
  });
  for (const row of ticks(down, cellHeight, 14))
    c.write(`${row ? "" : rowNoun(name)} ${firstRow + row * rowsPerBin}`, GUTTER - 7, Math.max(6, (row + 0.5) * cellHeight), "right");
  for (const bin of ticks(across, x(1) - x(0), 50))
    if (x(bin) < c.width - 30) c.write(bin * columnsPerBin, x(bin), down * cellHeight + 10, "left");

  const keys = detail.inNoise
    ? [key("0", swatch(PASSING), `${report.alarm} ${UNIT}`), key(swatch(FAILING, "·"), `to ${digits(report.alarm * 10 ** decades)}`)]
    : [key("0", swatch(SPREAD), digits(largest))];
  const pointed = key();
  c.block.append(h("div", { className: "legend" }, keys, pointed));
  c.canvas.onmousemove = ({ offsetX, offsetY }) => {
    const [row, bin] = [Math.floor(offsetY / cellHeight), Math.floor(((offsetX - GUTTER) * across) / (c.width - GUTTER))];
    const run = (noun, i, size, count, offset) => span(noun, offset + i * size, offset + Math.min(count, (i + 1) * size));
    pointed.textContent = row < 0 || row >= down || bin < 0 || bin >= across ? "" :
      `${run(rowNoun(name), row, rowsPerBin, rows, firstRow)}, ${run("channel", bin, columnsPerBin, width, 0)}: ${digits(errors[row * across + bin])}`;
  };
}

function drawHeads(parent, detail) {
  const title = `Error by head${detail.inNoise ? ` (${UNIT})` : ""}`;
  drawBars(parent, title, "head", valuesOf(detail.heads), (i) => i * detail.bins[2], detail.inNoise ? report.alarm : null);
}

// Above the alarm the scale is logarithmic, to show both rounding and a bug millions of times as large.
function drawBars(parent, title, noun, values, labelOf, alarm, chosen = -1) {
  const [top, base] = [6, 70];
  const largest = values.reduce((a, b) => (Number.isFinite(b) ? Math.max(a, b) : a), 0);
  const c = chart(parent, title, `${title}; the largest finite value is ${digits(largest)}`, base + 20);
  const high = alarm === null ? largest || 1 : clamp(largest, alarm, FARTHEST);
  const scaled = (value) => (alarm === null ? value : Math.log1p((2 * value) / alarm));
  const y = (value) => base - (base - top) * (value <= high ? scaled(value) / scaled(high) : 1);
  const each = Math.min((c.width - GUTTER) / values.length, 44);
  const fails = (value) => alarm !== null && !(value <= alarm);
  // Failing bars go last, so that none is hidden where bars overlap.
  for (const failing of [false, true]) {
    values.forEach((value, i) => {
      if (value === null || fails(value) !== failing) return;
      const fill = failing ? colours.over : alarm === null ? colours.some : colours.tense;
      c.box(fill, GUTTER + i * each, y(value) - 1, Math.max(1, each * (each > 5 ? 0.8 : 1)), base - y(value) + 1);
    });
  }
  if (chosen >= 0) c.box(colours.ink, GUTTER + chosen * each, base + 2, Math.max(2, each * 0.8), 3);
  if (alarm !== null) {
    for (let x = GUTTER; x < GUTTER + values.length * each; x += 6) c.box(colours.quiet, x, y(alarm), 3, 1);
    c.write(`alarm ${alarm}`, GUTTER - 7, Math.min(y(alarm), base - 4), "right");
  }
  if (alarm === null || y(alarm) > top + 11) c.write(`${largest > high ? "≥ " : ""}${digits(high)}`, GUTTER - 7, top, "right");
  c.write(noun, GUTTER - 7, base + 13, "right");
  for (const i of ticks(values.length, each, 30)) c.write(labelOf(i), GUTTER + (i + 0.4) * each, base + 13, "center");
}

function drawCache(parent, { rows, due, written }) {
  const should = due[1] > due[0] ? [due] : [];
  const list = (runs) => runs.map(([first, end]) => span("row", first, end)).join(", ") || "no row";
  const text = `This step changed ${list(written)}. It had to write ${list(should)}.`;
  const c = chart(parent, "Rows of the cache", text, 58);
  c.block.id = "cache";
  // Only the part around what happened, since one row of thousands would not show.
  const edges = [...due, ...written.flat()];
  const [first, end] = [Math.max(0, Math.min(...edges) - 24), Math.min(Math.max(rows, 1), Math.max(...edges) + 8)];
  const each = (c.width - GUTTER) / (end - first);
  const x = (row) => GUTTER + (row - first) * each;
  const fill = (colour, from, to, y) => c.box(colour, x(from), y, Math.max(2, x(to) - x(from)), 17);
  for (const [label, runs, y] of [["due", should, 0], ["written", written, 21]]) {
    c.write(label, GUTTER - 7, y + 9, "right");
    fill(colours.calm, first, end, y);
    for (const [from, to] of runs) {
      fill(colours.over, from, to, y);
      const [start, stop] = [Math.max(from, due[0]), Math.min(to, due[1])];
      if (stop > start) fill(colours.tense, start, stop, y);
    }
  }
  for (let row = first + 1; row <= end && each >= 6; row++) c.box(colours.card, x(row) - 1, 0, 1, 38);
  for (const i of ticks(end - first, each, 30)) c.write(first + i, x(first + i + 0.5), 50, "center");
  c.block.append(h("p", {}, text));
}

function worstElements(name, detail) {
  if (detail.worst.length === 0) return note("Every element is exactly as expected.");
  const [firstRow, , width, headWidth] = detail.sizes;
  const byHead = headWidth < width;
  const titles = [rowNoun(name), ...(byHead ? ["head"] : []), name.axis === "head" ? "element" : "channel",
    ...(report.diff ? ["B", "A"] : ["engine", "expected"]), "error", ...(detail.inNoise ? [UNIT] : [])];
  const rows = detail.worst.map(([row, column, ...figures]) => ({
    cells: [firstRow + row, ...(byHead ? [Math.floor(column / headWidth)] : []), column % headWidth, ...figures]
      .slice(0, titles.length),
  }));
  return h("div", { className: "scroll" }, table(titles.map((title) => `>${title}`), rows));
}


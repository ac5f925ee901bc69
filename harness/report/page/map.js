// The map of layers by steps, with the KL of each step below it.

class LayerMap {
  static LEFT = 70;
  static TOP = 20;
  static KL_HEIGHT = 56;

  constructor(canvas, choose) {
    this.canvas = canvas;
    this.choose = choose;
    canvas.onclick = (event) => {
      const cell = this.cellAt(event);
      if (cell) choose(cell);
    };
    canvas.onmousemove = (event) => this.describe(this.cellAt(event) ?? this.view);
    canvas.onmouseleave = () => this.describe(this.view);
    canvas.onkeydown = (event) => this.press(event);
  }

  show(view) {
    this.view = view;
    this.scenario = scenarioAt(view.scenario);
    const { LEFT, TOP, KL_HEIGHT } = LayerMap;
    const count = this.scenario.moments.length;
    const hasKl = this.scenario.moments.some((moment) => moment.kl !== null);
    this.rowHeight = clamp(Math.floor(450 / ROWS), 9, 40);
    this.bottom = TOP + ROWS * this.rowHeight;
    this.surface = surface(this.canvas, this.bottom + (hasKl ? KL_HEIGHT + 26 : 4));
    // Where steps outnumber pixels, a column shows the worst of several.
    const room = Math.max(this.surface.width - LEFT - 4, 30);
    this.perColumn = Math.ceil(count / Math.floor(room / 3));
    this.columns = Math.ceil(count / this.perColumn);
    this.columnWidth = room / this.columns;
    // Accumulated error is coloured up to 1, an error as large as the tensor.
    const least = this.scenario.spread.reduce((low, code) => (code > 0 && code < low ? code : low), ABSENT);
    this.floor = clamp(10 ** Math.floor(Math.log10(valueOf(least) || 1e-3)), 1e-9, 1e-2) || 1e-2;

    this.drawCells();
    this.drawAxes();
    if (hasKl) this.drawKl();
    this.drawCursor();
    this.drawLegend();
    this.describe(view);
  }

  x(column) { return LayerMap.LEFT + Math.round(column * this.columnWidth); }
  y(row) { return LayerMap.TOP + row * this.rowHeight; }
  width(column) { return this.x(column + 1) - this.x(column) - (this.columnWidth >= 7 ? 1 : 0); }

  // Of a column's moments, the one with the highest `rank`.
  worstIn(column, rank) {
    let worst = column * this.perColumn;
    const end = Math.min(worst + this.perColumn, this.scenario.moments.length);
    for (let m = worst + 1; m < end; m++) if (rank(m) > rank(worst)) worst = m;
    return worst;
  }

  worstMoment(column, row) { return this.worstIn(column, (m) => this.scenario.rank(this.scenario.cell(m, row))); }

  fillOf(column, row, t) {
    const s = this.scenario;
    if (this.view.mode === "accumulated") {
      const code = s.spread[this.worstIn(column, (m) => s.spread[m * ROWS + row]) * ROWS + row];
      return code < 0 ? null : spreadColour(valueOf(code), this.floor, 1);
    }
    if (t < 0) return null;
    if (s.status(t) === "waived") return colours.waived;
    return scoreColour(s.figure(t, "score"), report.alarm, s.status(t) === "diverged");
  }

  drawCells() {
    const { pen, box } = this.surface;
    const hatch = hatching(pen);
    this.divergedRows = new Set();
    for (let row = 0; row < ROWS; row++) {
      for (let column = 0; column < this.columns; column++) {
        const t = this.scenario.cell(this.worstMoment(column, row), row);
        const place = [this.x(column), this.y(row), this.width(column), this.rowHeight - 1];
        box(this.fillOf(column, row, t) ?? hatch, ...place);
        const status = t < 0 ? "pass" : this.scenario.status(t);
        if (status === "diverged") this.divergedRows.add(row);
        if (status !== "pass") this.drawMark(status, ...place);
      }
    }
  }

  // A cross, or in a cell too narrow for one, a bar. Colour alone never says that a cell diverged.
  drawMark(status, x, y, width, height) {
    const { pen, box, write } = this.surface;
    const [cx, cy] = [x + width / 2, y + height / 2];
    if (status === "waived") return width >= 8 ? write("~", cx, cy, "center", colours.ink) : box(colours.ink, x, cy, 1, 1);
    const arm = clamp(Math.min(width, height) / 2 - 2, 2, 4.5);
    const wide = this.columnWidth >= 8;
    if (this.view.mode === "accumulated") {
      const [w, high] = wide ? [2 * arm + 5, 2 * arm + 5] : [width, 6];
      box(colours.over, cx - w / 2, cy - high / 2, w, high);
    }
    if (!wide) return box(colours.mark, x, Math.round(cy - 1), width, 2);
    pen.strokeStyle = colours.mark;
    pen.lineWidth = 1.6;
    pen.stroke(new Path2D(`M${cx - arm} ${cy - arm}l${2 * arm} ${2 * arm}m0 ${-2 * arm}l${-2 * arm} ${2 * arm}`));
  }

  drawAxes() {
    const { write, width } = this.surface;
    const { LEFT, TOP } = LayerMap;
    const layers = ticks(report.layers, this.rowHeight, 11).map((layer) => layer + 1);
    // Where rows are thinner than their labels, the more telling labels keep their neighbours out.
    const labelled = [];
    for (const row of [...this.divergedRows].sort((a, b) => a - b).concat(0, ROWS - 1, layers)) {
      if (labelled.some((other) => Math.abs(other - row) * this.rowHeight < 11)) continue;
      labelled.push(row);
      const diverged = this.divergedRows.has(row);
      write(`${diverged ? "✕ " : ""}${rowName(row)}`, LEFT - 7, this.y(row + 0.5), "right", diverged ? colours.diverged : colours.quiet);
    }
    write("step", LEFT - 7, TOP / 2, "right");
    const moments = this.scenario.moments;
    const steps = new Set(ticks(moments.at(-1).step + 1, (width - LEFT) / (moments.at(-1).step + 1), 30));
    let free = 0;
    moments.forEach(({ step }, m) => {
      const x = this.x(Math.floor(m / this.perColumn) + 0.5);
      if (!steps.delete(step) || x < free || x > width - 10) return;
      write(step, x, TOP / 2, "center");
      free = x + 24;
    });
  }

  drawKl() {
    const { box, write } = this.surface;
    const { LEFT, KL_HEIGHT } = LayerMap;
    const moments = this.scenario.moments;
    const [top, base] = [this.bottom + 10, this.bottom + 10 + KL_HEIGHT];
    const decades = moments.filter(({ kl }) => kl > 0 && kl < Infinity).map(({ kl }) => Math.log10(kl));
    const high = Math.ceil(decades.reduce((a, b) => Math.max(a, b), -2));
    const low = Math.max(high - 12, Math.floor(decades.reduce((a, b) => Math.min(a, b), high - 2)) - 1);
    for (const [decade, y] of [[high, top], [low, base]]) {
      box(colours.line, LEFT, y, this.x(this.columns) - LEFT, 1);
      write(digits(10 ** decade), LEFT - 7, y + (y === top ? 3 : -3), "right");
    }
    write("KL", LEFT - 7, (top + base) / 2, "right", colours.ink);
    for (let column = 0; column < this.columns; column++) {
      const { kl } = moments[this.worstIn(column, (m) => moments[m].kl ?? -1)];
      if (kl === null) continue;
      const height = Math.max(1, KL_HEIGHT * clamp((Math.log10(kl) - low) / (high - low), 0, 1));
      const width = Math.min(this.width(column), 28);
      const x = this.x(column) + (this.width(column) - width) / 2;
      box(colours.some, x, base - height, width, height);
      const { changed } = moments[this.worstIn(column, (m) => moments[m].changed ?? 0)];
      if (changed > 0) box(colours.ink, x + width / 2 - Math.min(width, 6) / 2, base + 5, Math.min(width, 6), 6);
    }
  }

  drawCursor() {
    const { pen } = this.surface;
    const column = Math.floor(this.view.moment / this.perColumn);
    // Two rings, so that one shows on any colour.
    for (const [colour, out] of [[colours.card, 3], [colours.ink, 1]]) {
      Object.assign(pen, { strokeStyle: colour, lineWidth: 2 });
      pen.strokeRect(this.x(column) - out, this.y(this.view.row) - out, this.width(column) + 2 * out, this.rowHeight - 1 + 2 * out);
    }
  }

  drawLegend() {
    const cross = this.columnWidth >= 8 ? "✕" : "━";
    const byScore = this.view.mode === "score";
    const keys = byScore
      ? scoreKeys(report.alarm, cross)
      : [key(`relative L2: ${digits(this.floor)}`, swatch(SPREAD), "1"), key(swatch(["over"], cross), "diverges here")];
    if (byScore && this.scenario.cells.some((t) => t >= 0 && this.scenario.status(t) === "waived"))
      keys.push(key(swatch(["waived"], "~"), "waived"));
    keys.push(key(h("span", { className: "swatch hatched" }), byScore ? this.scenario.data.absent : "not measured"));
    if (this.scenario.moments.some(({ changed }) => changed > 0)) keys.push(key("■ top token changes"));
    $("#legend").replaceChildren(...keys);
  }

  describe({ moment, row }) {
    const s = this.scenario;
    const [t, spread, { kl, changed }] = [s.cell(moment, row), s.spread[moment * ROWS + row], s.moments[moment]];
    const parts = [t < 0 ? s.data.absent : `${s.name(t).stage} scores ${digits(s.figure(t, "score"))} (${s.status(t)})`];
    if (spread >= 0) parts.push(`accumulated ${digits(valueOf(spread))}`);
    if (kl !== null) parts.push(`KL ${digits(kl)}${changed > 0 ? ", top token changes" : ""}`);
    const text = `${rowName(row)}, ${momentText(s.moments[moment])}: ${parts.join(" · ")}`;
    if ($("#readout").textContent !== text) $("#readout").textContent = text;
  }

  // Below the map, a column of KL stands for the head.
  cellAt({ offsetX, offsetY }) {
    const column = Math.floor((offsetX - LayerMap.LEFT) / this.columnWidth);
    const row = Math.min(Math.floor((offsetY - LayerMap.TOP) / this.rowHeight), ROWS - 1);
    return column < 0 || column >= this.columns || row < 0 ? null : { moment: this.worstMoment(column, row), row };
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const { moment, row } = this.view;
    const { cells, moments } = this.scenario;
    const moves = {
      ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
      PageUp: [-10, 0], PageDown: [10, 0], Home: [-Infinity, 0], End: [Infinity, 0],
    };
    if (event.key in moves) {
      const [across, down] = moves[event.key];
      this.choose({ moment: clamp(moment + across, 0, moments.length - 1), row: clamp(row + down, 0, ROWS - 1) });
    } else if (event.key.toLowerCase() === "n") {
      const after = (start) => cells.findIndex((t, cell) => cell > start && t >= 0 && this.scenario.status(t) === "diverged");
      const next = [after(moment * ROWS + row), after(-1)].find((cell) => cell >= 0);
      if (next !== undefined) this.choose({ moment: Math.floor(next / ROWS), row: next % ROWS });
    } else if (event.key === "Enter") {
      $("#layer [aria-current=true] button")?.focus();
    } else {
      return;
    }
    event.preventDefault();
  }
}


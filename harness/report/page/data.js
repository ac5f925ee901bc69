// Reads what html.cpp wrote. A tensor is an index into its scenario's packed records.

const report = JSON.parse(document.getElementById("data").textContent);
const names = report.names.map(([full, stage, row, axis, formula, isAlias], index) => ({ full, stage, row, axis, formula, isAlias, index }));
const ROWS = report.layers + 2; // the embedding, the layers, the head
const STATUSES = ["pass", "diverged", "waived"];
const FIGURES = ["score", "maxAbs", "relativeL2", "cosineGap", "accumulated"];
const RECORD = 2 + FIGURES.length;

function wordsOf(base64) {
  const bytes = atob(base64);
  const words = new Uint16Array(bytes.length / 2);
  for (let i = 0; i < words.length; i++) words[i] = bytes.charCodeAt(2 * i) | (bytes.charCodeAt(2 * i + 1) << 8);
  return words;
}

// Larger codes are worse: numbers, then infinity, then NaN.
const ABSENT = 65535;
function valueOf(code) {
  if (code >= 65533) return [Infinity, NaN, null][code - 65533];
  return code && (100 + ((code - 1) % 900)) * 10 ** (Math.floor((code - 1) / 900) - 35);
}

const valuesOf = (base64) => Array.from(wordsOf(base64), valueOf);
const rowName = (row) => (row === 0 ? "embed" : row === ROWS - 1 ? "head" : `layer ${row - 1}`);

class Scenario {
  constructor(data) {
    this.data = data;
    this.words = wordsOf(data.tensors);
    const impact = valuesOf(data.impact);
    let end = 0;
    this.moments = data.moments.map(([step, seq, during, tensors, length], i) => ({
      step, seq, during, length, first: end, end: (end += tensors),
      kl: impact[2 * i], changed: impact[2 * i + 1],
    }));

    // By moment and row: the tensor that speaks for the cell, and the code of its largest accumulated error.
    this.cells = new Int32Array(this.moments.length * ROWS).fill(-1);
    this.spread = new Int32Array(this.cells.length).fill(-1);
    this.moments.forEach((moment, m) => {
      for (let t = moment.first; t < moment.end; t++) {
        const cell = m * ROWS + this.name(t).row;
        const kept = this.cells[cell];
        if (kept < 0 || (this.status(kept) !== "diverged" && this.rank(t) > this.rank(kept))) this.cells[cell] = t;
        const accumulated = this.words[t * RECORD + RECORD - 1];
        if (accumulated !== ABSENT) this.spread[cell] = Math.max(this.spread[cell], accumulated);
      }
    });
  }

  name(t) { return names[this.words[t * RECORD]]; }
  status(t) { return STATUSES[this.words[t * RECORD + 1]]; }
  figure(t, which) { return valueOf(this.words[t * RECORD + 2 + FIGURES.indexOf(which)]); }
  rank(t) { return t < 0 ? -1 : [0, 2, 1][this.words[t * RECORD + 1]] * 65536 + this.words[t * RECORD + 2]; }
  cell(m, row) { return this.cells[m * ROWS + row]; }

  find(m, name) {
    for (let t = this.moments[m].first; t < this.moments[m].end; t++) if (this.name(t) === name) return t;
    return -1;
  }

  worstCell() {
    let worst = 0;
    this.cells.forEach((t, cell) => { if (this.rank(t) > this.rank(this.cells[worst])) worst = cell; });
    return { moment: Math.floor(worst / ROWS), row: worst % ROWS };
  }
}

const decoded = [];
const scenarioAt = (index) => (decoded[index] ??= new Scenario(report.scenarios[index]));


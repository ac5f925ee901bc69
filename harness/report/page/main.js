// The verdict, the lists, and what is chosen.

const view = { scenario: 0, moment: 0, row: 0, name: null, mode: "score" };
const map = new LayerMap($("#map"), choose);

// Changes what is shown. Without a tensor's name, the cell's most telling tensor is taken.
function choose(change, focus) {
  Object.assign(view, { name: null }, change);
  const s = scenarioAt(view.scenario);
  if (s.moments.length > 0) {
    if (view.name) view.row = view.name.row;
    if (view.name && s.find(view.moment, view.name) < 0) view.name = null;
    const t = s.cell(view.moment, view.row);
    if (!view.name && t >= 0) view.name = s.name(t);
  }
  render();
  if (focus) $(focus)?.focus();
}

function openScenario(scenario, finding = report.scenarios[scenario].findings[0], focus) {
  const place = finding?.moment === undefined ? scenarioAt(scenario).worstCell() : { moment: finding.moment, row: 0 };
  choose({ scenario, ...place, name: names[finding?.name] }, focus);
}

function render() {
  readColours();
  const s = scenarioAt(view.scenario);
  document.querySelectorAll("#scenarios tbody tr").forEach((row, i) => (row.ariaCurrent = String(i === view.scenario)));
  $("#explorer").hidden = s.words.length === 0;
  if (s.words.length === 0) return;
  $("#explorer").classList.toggle("wide", s.moments.length > 48);
  $("#map-title").textContent = `Layers by step${report.scenarios.length > 1 ? `: ${s.data.name}` : ""}`;
  showLayer(view, choose);
  showTensor(view, choose);
  map.show(view);
}

function showSummary(first) {
  const { verdict, conclusion, setting, command } = report;
  $("#summary").classList.add(verdict);
  $("#verdict").textContent = statusText(verdict);
  const opens = report.scenarios[first]?.findings[0]?.name !== undefined;
  $("#headline").append(opens ? link(conclusion.headline, () => openScenario(first, undefined, "#tensor")) : conclusion.headline);
  $("#evidence").append(...factItems(conclusion.facts));
  $("#evidence").hidden = conclusion.facts.length === 0;
  $("#setting").append(...factItems(setting));
  $("#reproduce").hidden = !command;
  $("#command").textContent = command;
  $("#copy").onclick = () => {
    getSelection().selectAllChildren($("#command")); // the Clipboard API is absent over plain HTTP
    $("#copy").textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
}

function showScenarios() {
  $("#scenarios").hidden = report.scenarios.length < 2;
  $("#scenarios .scroll").append(table(["scenario", "verdict", ">steps", "result"], report.scenarios.map((s, i) => ({
    cells: [s.tensors ? link(s.name) : s.name, statusLabel(s.verdict), s.steps, s.outline],
    open: s.tensors ? () => openScenario(i, undefined, "#map") : null,
  }))));
}

function showDivergences() {
  const several = report.scenarios.length > 1;
  const rows = report.scenarios.flatMap((s, i) => s.findings.map((finding) => {
    const name = names[finding.name];
    return {
      cells: [...(several ? [s.name] : []), name ? link(name.full, null, "name") : "", finding.step, finding.during,
        finding.score, h("span", { className: "name" }, finding.cause), finding.message],
      open: name ? () => openScenario(i, finding, "#tensor") : null,
    };
  }));
  $("#divergences").hidden = rows.length === 0 || report.diff;
  $("#divergences .scroll").append(
    table([...(several ? ["scenario"] : []), "tensor", ">step", "during", ">score", "cause", "evidence"], rows));
}

function start() {
  const first = report.scenarios.findIndex((s) => s.verdict === "diverged");
  showSummary(first);
  showScenarios();
  showDivergences();
  if (report.diff) {
    $("[value=score] + span").textContent = "Against the bound";
    $("[value=accumulated] + span").textContent = "Relative L2";
  }
  $("#modes").onchange = (event) => choose({ mode: event.target.value, name: view.name });
  $("#plain").remove();
  $("main").hidden = false;
  openScenario(first >= 0 ? first : Math.max(0, report.scenarios.findIndex((s) => s.tensors)));
  addEventListener("resize", render);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
}

start();

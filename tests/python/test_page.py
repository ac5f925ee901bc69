"""report.html, in headless Chromium."""

import itertools
import json
import shutil

import pytest
from numpy_engine import Minimal
from support import FIXTURES, MARKUP, command

import firstdiff

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
expect = playwright.expect


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not path:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a report. The test fails if the page logs anything, or asks for anything but itself."""
    trouble = []

    def open_report(out, **options):
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 800}, **options)
        url = (out / "report.html").as_uri()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda request: request.url == url or trouble.append(request.url))
        page.goto(url)
        return page

    yield open_report
    for context in browser.contexts:
        context.close()
    assert not trouble


@pytest.fixture(scope="module")
def cache_out(tmp_path_factory):
    out = tmp_path_factory.mktemp("cache")
    command(
        "run",
        "--model",
        "tiny:qwen3_5",
        "--engine",
        "cuda-sim",
        "--fault",
        "bad-cache-offset:4",
        "--out",
        out,
    )
    return out


def cell(page, step, row):
    """The top left of a cell of the map, just inside the cursor and clear of any mark."""
    return page.evaluate("([m, row]) => ({x: map.x(m) + 4, y: map.y(row) + 4})", [step, row])


def pixels(page, step, row):
    """The colours in a patch of a cell."""
    read = """({x, y}) => {
        const copy = new OffscreenCanvas(8, 8).getContext("2d");
        copy.drawImage(document.querySelector("#map"), -x, -y);
        return [...copy.getImageData(0, 0, 8, 8).data];
    }"""
    values = page.evaluate(read, cell(page, step, row))
    return {tuple(values[i : i + 4]) for i in range(0, len(values), 4)}


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_first_screen_has_the_whole_verdict(visit, cache_out, scheme):
    page = visit(cache_out, color_scheme=scheme)
    summary = page.locator("#summary")
    expect(summary).to_be_in_viewport(ratio=1)
    for words in (
        "✕ diverged",
        "step 2 (decode, position 22), layer 4 (attention), k_cache",
        "cache_offset: k_cache is written 1 row early",
        "the top token",
        "run --model tiny:qwen3_5 --engine cuda-sim --fault bad-cache-offset:4",
        "kernels were emulated",
    ):
        expect(summary).to_contain_text(words)
    red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 50) == (scheme == "dark")


def test_the_first_divergence_opens_its_tensor(visit, cache_out):
    page = visit(cache_out)
    page.click("#map", position=cell(page, 0, 1))
    expect(page.locator("#layer h2")).to_have_text("Layer 0 (gated delta net)")
    page.click("#headline button")
    expect(page.locator("#tensor h2")).to_have_text("layers.4.k_cache")
    expect(page.locator("#tensor h2")).to_be_in_viewport()
    expect(page.locator("#cache")).to_contain_text("This step changed row 21. It had to write row 22.")
    assert {row.split()[0] for row in page.locator("#worst tbody tr").all_inner_texts()} <= {"21", "22"}
    expect(page.get_by_role("img", name="Error by head")).to_be_visible()


def test_a_tensor_has_its_formula_whether_it_diverged_or_not(visit, cache_out):
    page = visit(cache_out)
    formula = page.locator("#tensor dd.formula")
    expect(formula).to_have_text("k_cache = k_rope of every token so far, by position")
    page.locator("#layer button", has_text="mlp_act").click()
    expect(formula).to_have_text("mlp_act = SiLU(mlp_gate) ⊙ mlp_up")


def test_bars_far_above_the_alarm_keep_their_differences(visit, tmp_path):
    report = firstdiff.run(
        "tiny:qwen3", "cuda-sim", precision="f32", fault="bad-cache-offset:1", out=tmp_path
    )
    assert report.first.score > 1e6
    heights = visit(tmp_path).evaluate(
        """() => {
            const [tops, pen] = [[], CanvasRenderingContext2D.prototype];
            pen.fillRect = (x, y, width, height) => height > 3 && tops.push(y);
            drawBars(document.body, "", "step", [1e5, 1e6, 1e7], String, 4);
            return tops;
        }"""
    )
    assert heights[0] > heights[1] + 3 > heights[2] + 6


def test_no_two_labels_of_sixty_layers_overlap(visit, cache_out):
    labels = visit(cache_out).evaluate(
        """() => {
            const written = [];
            map.surface.write = (text, x, y) => /layer|embed|head/.test(text) && written.push([y, text]);
            map.rowHeight = 8; // as with 60 layers
            map.drawAxes();
            return written.sort((a, b) => a[0] - b[0]);
        }"""
    )
    assert "✕ layer 4" in [text for _, text in labels]
    assert min(after[0] - before[0] for before, after in itertools.pairwise(labels)) >= 11


def test_a_modules_path_is_not_listed_as_untapped_beside_the_stage_that_it_is(visit, tmp_path):
    pytest.importorskip("transformers", reason="transformers is not installed")
    report = firstdiff.run("tiny:llama:plain", "reference", reference="transformers", decode=0, out=tmp_path)
    assert "self_attn.q_proj" not in report.data["coverage"]["untapped"]
    page = visit(tmp_path)
    page.click("#map", position=cell(page, 0, 1))
    expect(page.locator("#layer")).to_contain_text("q_proj")
    expect(page.locator("#layer")).not_to_contain_text("self_attn.q_proj")


def test_a_cell_opens_its_stages_with_the_figures_of_the_json(visit, cache_out):
    page = visit(cache_out)
    page.click("#map", position=cell(page, 3, 5))
    tensors = json.loads((cache_out / "report.json").read_text())["tensors"]
    wanted = [t for t in tensors if (t["step"], t["layer"]) == (3, 4)]
    rows = [row.split("\t") for row in page.locator("#layer tbody tr").all_inner_texts()]
    assert [(row[0], row[1][2:]) for row in rows] == [(t["stage"], t["status"]) for t in wanted]
    for row, t in zip(rows, wanted, strict=True):
        figures = [t["score"], t["max_abs"], t["relative_l2"], t["accumulated"]]
        assert [float(row[i]) for i in (2, 3, 4, 6)] == pytest.approx(figures, rel=0.006)
        assert eval(row[5].replace("\N{MINUS SIGN}", "-")) == pytest.approx(t["cosine"], abs=1e-3)


def test_the_keyboard_reaches_a_tensor(visit, cache_out):
    page = visit(cache_out)
    for _ in range(6):
        if not page.evaluate("document.activeElement.id === 'map'"):
            page.keyboard.press("Tab")
    for key in ("Home", "ArrowUp", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#readout")).to_contain_text("layer 3, step 1")
    for key in ("n", "Enter", "Shift+Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#tensor .heading")).to_contain_text("layers.4.k_rope✓ passstep 2")


def test_the_map_shows_the_origin_and_then_the_spread(visit, tmp_path):
    firstdiff.run("tiny:qwen3_5", "cuda-sim", fault="dropped-mlp-residual:1", layers="0-1,3-4", out=tmp_path)
    page = visit(tmp_path)

    def lightness(step, row):
        (colour,) = pixels(page, step, row)
        return sum(colour[:3]) / 3

    assert lightness(3, 2) < lightness(3, 5) - 60
    assert len(pixels(page, 3, 3)) > 1  # hatched, since layer 2 is not tapped
    page.get_by_text("Accumulated error").click()
    assert lightness(3, 5) < lightness(0, 5) - 40


def test_every_independent_divergence_is_listed(visit, hostile_out):
    page = visit(hostile_out)
    expect(page.locator("#divergences tbody tr").first).to_contain_text("layers.1.mlp_out")
    page.locator("#divergences").get_by_role("button", name="logits").click()
    expect(page.locator("#tensor h2")).to_have_text("logits")
    expect(page.locator("#worst tbody tr").first).to_contain_text("inf")


def test_markup_stays_text_with_scripts_or_without(visit, hostile_out):
    for scripts, where in ((True, "#setting"), (False, "#plain")):
        page = visit(hostile_out, java_script_enabled=scripts)
        assert MARKUP in page.locator(where).inner_text()
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_several_scenarios_get_an_index(visit, tmp_path):
    report = firstdiff.run(
        "tiny:qwen2", Minimal, scenario="all", decode=2, precision="f32", out=tmp_path / "all"
    )
    (tmp_path / "all" / "report.html").rename(tmp_path / "report.html")  # it needs no other file
    page = visit(tmp_path)
    expect(page.locator("#scenarios tbody tr")).to_have_count(len(report.scenarios))
    last = [s.name for s in report.scenarios if s.verdict == "pass"][-1]
    page.locator("#scenarios").get_by_role("button", name=last, exact=True).click()
    expect(page.locator("#map-title")).to_contain_text(last)


def test_a_diff_has_the_same_page(visit, tmp_path):
    dumps = FIXTURES / "dumps"
    firstdiff.diff(dumps / "clean_fp32", dumps / "kv_wrong_offset", atol=0.5, out=tmp_path)
    page = visit(tmp_path)
    expect(page.locator("#tensor h2")).to_have_text("layers.3.k_cache")
    expect(page.locator("#worst")).to_contain_text("× bound")


def test_a_run_with_nothing_compared_says_why(visit, tmp_path):
    firstdiff.run("tiny:qwen2", Minimal, scenario="fork", out=tmp_path)
    page = visit(tmp_path)
    expect(page.locator("#verdict")).to_have_text("? inconclusive")
    expect(page.locator("#explorer")).to_be_hidden()

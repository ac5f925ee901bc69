#include "harness/jobs/merge_state.h"

#include <fmt/format.h>

#include <bit>
#include <fstream>
#include <nlohmann/json.hpp>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/error.h"
#include "core/interrupt.h"
#include "core/text.h"
#include "harness/report/files.h"
#include "harness/trace/run_json.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMostValuesDigested = 16 << 20;
constexpr size_t kStepsDigested = 64;

class Digest {
 public:
  void add(std::span<const std::byte> bytes) {
    hash_ = XXH3_64bits_withSeed(bytes.data(), bytes.size(), hash_);
  }
  Digest& add(std::string_view text) {
    add(std::as_bytes(std::span(text)));
    return *this;
  }
  std::string text() const { return fmt::format("{:016x}", hash_); }

 private:
  uint64_t hash_ = 0;
};

// Writes values to one flat JSON list, or reads them back from it in the same order.
class Archive {
 public:
  Archive() = default;
  explicit Archive(nlohmann::json items) : items_(std::move(items)), is_reading_(true) {}

  std::string text() const { return items_.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace); }

  template <class... Values>
  void operator()(Values&... values) {
    (move(values), ...);
  }

 private:
  template <class Plain>
  void plain(Plain& value) {
    if (is_reading_) {
      items_.at(next_++).get_to(value);
    } else {
      items_.push_back(value);
    }
  }

  size_t count(size_t size) {
    plain(size);
    if (size > items_.size() && is_reading_) throw std::out_of_range("a list is too long");
    return size;
  }

  void move(std::string& text) { plain(text); }

  template <class Whole>
  requires std::is_integral_v<Whole> || std::is_enum_v<Whole>
  void move(Whole& value) {
    auto wide = static_cast<int64_t>(value);
    plain(wide);
    value = static_cast<Whole>(wide);
  }

  // As its bits, since JSON has no NaN or infinity.
  template <std::floating_point Real>
  void move(Real& value) {
    auto bits = std::bit_cast<std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>>(value);
    plain(bits);
    value = std::bit_cast<Real>(bits);
  }

  void move(Stage& stage) {
    std::string name(name_of(stage));
    plain(name);
    if (is_reading_) stage = own_stage(name);
  }

  void move(Ranges& ranges) {
    std::vector<Ranges::Run> runs = ranges.runs();
    move(runs);
    ranges = Ranges(runs);
  }

  template <class First, class Second>
  void move(std::pair<First, Second>& pair) {
    (*this)(pair.first, pair.second);
  }

  template <class Value>
  void move(std::optional<Value>& value) {
    if (count(value ? 1 : 0) > 0) move(value ? *value : value.emplace());
  }

  template <class Value>
  void move(std::vector<Value>& values) {
    values.resize(count(values.size()));
    for (Value& value : values) move(value);
  }

  template <class Key, class Value>
  void move(std::map<Key, Value>& map) {
    std::vector<std::pair<Key, Value>> items(map.begin(), map.end());
    move(items);
    map = {items.begin(), items.end()};
  }

  // The binding names every member, so one that is added to a struct cannot be forgotten here.
#define FIRSTDIFF_MEMBERS(Type, ...)                                              \
  void move(Type& whole) { /* NOLINT(bugprone-macro-parentheses): it is a type */ \
    auto& [__VA_ARGS__] = whole;                                                  \
    (*this)(__VA_ARGS__);                                                         \
  }
  FIRSTDIFF_MEMBERS(TensorId, layer, stage)
  FIRSTDIFF_MEMBERS(TensorFigure, tensor, value)
  FIRSTDIFF_MEMBERS(Convention, name, summary, opposite)
  FIRSTDIFF_MEMBERS(Waiver, layer, stage, cause, reason, max_error, origin)
  FIRSTDIFF_MEMBERS(Waived, count, largest_error)
  FIRSTDIFF_MEMBERS(WaivedTensor, moment, id, waiver, error)
  FIRSTDIFF_MEMBERS(Measured, moment, id, status, score, max_abs, relative_l2, cosine_gap, accumulated)
  FIRSTDIFF_MEMBERS(RowRun, first, end)
  FIRSTDIFF_MEMBERS(CacheRows, rows, due, written)
  FIRSTDIFF_MEMBERS(Detail::Element, row, column, actual, expected, error)
  FIRSTDIFF_MEMBERS(Detail, moment, id, in_noise, first_row, rows, width, head_width, rows_per_bin,
                    columns_per_bin, heads_per_bin, grid, heads, worst, cache)
  FIRSTDIFF_MEMBERS(Finding, step, seq, tensor, score, cause, message, candidates, sites, during, mixer,
                    extent, last_sound, untapped, next_taps, moment, source, layers, ranks, mapping, unseen,
                    tapped_at, last_sound_at)
  FIRSTDIFF_MEMBERS(Moment, step, seq, position, tokens, during, kl, top1)
  FIRSTDIFF_MEMBERS(Impact, max_kl, top1_agreement, first_changed_step, worst_step, worst_seq)
  FIRSTDIFF_MEMBERS(Doubts, gap, other)
  FIRSTDIFF_MEMBERS(MergeFacts, kept, wanted, choices, doubts, whole_gap, whole_unchecked, waived, cause,
                    message, candidates)
  FIRSTDIFF_MEMBERS(JudgedPart::Piece, event, step, seq, position, rows, cell)
  FIRSTDIFF_MEMBERS(JudgedPart, pieces, judged, share, replayed, for_merge, reports)
  FIRSTDIFF_MEMBERS(ScenarioResult, name, verdict, reason, steps, compared, diverged, tokens, waived,
                    unchecked, convention_effects, first, impact, worst, tapped, sensitivity, moments,
                    tensors, divergences, details, remark, required, part, replay)
  FIRSTDIFF_MEMBERS(EngineFacts, name, device, kernels, precision, activations, fault, conventions,
                    tensor_ranks, pipeline_stages)
  FIRSTDIFF_MEMBERS(TokenCheck, tokens, differs_at, pieces)
  FIRSTDIFF_MEMBERS(Baseline, path, other_path, engine, atol, rtol)
  FIRSTDIFF_MEMBERS(Report, model, family, fingerprint, tensors, engine, scenarios, require_all, waivers,
                    file, mixers, command, prompt, baseline, states, known_conventions, has_choices,
                    reference, merge_state, formulas, aliases, revision, versions, token_check)
  FIRSTDIFF_MEMBERS(PrivateTexts, command, paths, values)
#undef FIRSTDIFF_MEMBERS

  nlohmann::json items_ = nlohmann::json::array();
  bool is_reading_ = false;
  size_t next_ = 0;
};

SavedPart saved_part_in(const nlohmann::json& report, const std::string& origin) {
  if (!report.is_object() || report.value("schema", nlohmann::json()) != "firstdiff-report/1")
    throw InputError(origin, "is not a report of firstdiff's");
  if (!report.contains("merge")) {
    throw InputError(origin,
                     "is not the report of a part; merge takes what `check` keeps in --out when it is given "
                     "--part, --steps, --positions, --layers or --last");
  }
  const nlohmann::json& merge = report.at("merge");
  if (const auto version = merge.at("version").get<std::string>(); version != FIRSTDIFF_VERSION) {
    throw InputError(origin,
                     fmt::format("firstdiff {} wrote it, and this is {}; check and merge with one release",
                                 printable(version), FIRSTDIFF_VERSION));
  }
  const auto& state = merge.at("state").get_ref<const std::string&>();
  if (merge.at("checksum") != Digest().add(state).text())
    throw InputError(origin, "damaged: the key \"merge\" does not match its checksum");
  SavedPart part{.origin = origin};
  Archive(nlohmann::json::parse(state))(part.report, part.private_texts, part.trace, part.layout);
  if (!part.report.scenarios.at(0).part) throw std::out_of_range("it has no part");
  return part;
}

template <class Input>
SavedPart saved_part_from(Input& input, const std::string& origin) {
  // The long lists would take a gigabyte as a tree.
  const auto is_needed = [](int depth, nlohmann::json::parse_event_t event, const nlohmann::json& key) {
    return depth != 1 || event != nlohmann::json::parse_event_t::key || key == "schema" || key == "merge";
  };
  const auto damaged = [&] {
    return InputError(origin, "damaged, or written by another build: the key \"merge\" cannot be read");
  };
  try {
    return saved_part_in(nlohmann::json::parse(input, is_needed), origin);
  } catch (const nlohmann::json::parse_error& error) {
    throw InputError(origin,
                     fmt::format("damaged, or no report.json: it stops being JSON at byte {}", error.byte));
  } catch (const nlohmann::json::exception&) {
    throw damaged();
  } catch (const std::logic_error&) {
    throw damaged();
  }
}

fs::path report_at(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? path / kReportFiles[0] : path;
}

}  // namespace

std::string trace_digest(const Trace& trace, const Schema& schema) {
  const TraceHeader& header = trace.header();
  Digest digest;
  // Not the scenario's name, which for a dump is that of its folder.
  digest.add(header.engine).add(header.precision.json_text()).add(run_to_json_text(header));
  int64_t values = 0;
  std::vector<TensorKey> ends;  // each event's last activation, which any other difference in it would reach
  for (const auto& [key, shape] : trace.shapes()) {
    digest.add(fmt::format("{} {} {} {}", key.event, key.seq, name_of(key.id), element_count(shape)));
    values += element_count(shape);
    if (schema.at(key.id).is_state() || element_count(shape) == 0) continue;
    if (ends.empty() || ends.back().event != key.event) ends.push_back(key);
    if (schema.order(key.id) > schema.order(ends.back().id)) ends.back() = key;
  }
  const auto reader = trace.reader();
  if (values <= kMostValuesDigested) {
    for (const auto& [key, shape] : trace.shapes()) digest.add(reader->read(key).bytes);
    return digest.text();
  }
  const size_t count = std::min(ends.size(), kStepsDigested);
  for (size_t i = 1; i <= count; ++i) {
    poll_interrupt();
    const TensorKey& key = ends[i * ends.size() / count - 1];
    const int64_t width = schema.at(key.id).width();
    digest.add(reader->read_rows(key, width, element_count(trace.shapes().at(key)) / width - 1, 1).bytes);
  }
  return digest.text();
}

std::string to_merge_state(SavedPart part) {
  part.report.merge_state.clear();
  Archive archive;
  archive(part.report, part.private_texts, part.trace, part.layout);
  const std::string state = archive.text();
  return nlohmann::json{
      {"version", FIRSTDIFF_VERSION}, {"checksum", Digest().add(state).text()}, {"state", state}}
      .dump();
}

SavedPart read_saved_part(const fs::path& path) {
  const fs::path file = report_at(path);
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored))
    throw InputError(file,
                     file == path ? "no such file or folder" : "no such file; has that part's check ended?");
  std::ifstream in(file, std::ios::binary);
  if (!in) throw InputError(file, "cannot be read");
  return saved_part_from(in, file);
}

SavedPart parse_saved_part(const std::string& text, const std::string& origin) {
  return saved_part_from(text, origin);
}

bool is_among_parts(const fs::path& folder, const std::vector<fs::path>& paths) {
  return !folder.empty() && std::ranges::any_of(paths, [&](const fs::path& path) {
    std::error_code ignored;
    return fs::equivalent(report_at(path), folder / kReportFiles[0], ignored);
  });
}

}  // namespace firstdiff

#include "harness/report/postable.h"

#include <algorithm>
#include <utility>

namespace firstdiff {
namespace {

constexpr std::string_view kLeftOut = "...";
// A shorter value, such as 1 or true, is no secret, and is in many messages by chance.
constexpr size_t kShortestHidden = 5;

void replace_each(std::string& text, const std::string& from, std::string_view to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
}

// An engine's message may name any file. A path is taken to start a word, and to have two names or more. In
// quotes, it may hold spaces.
void shorten_any_path(std::string& text) {
  constexpr std::string_view kQuotes = "'\"`", kBefore = " \t\n'\"`([{<>=:,;@|", kAfter = " \t\n'\"`)]}>,:;";
  replace_each(text, "file:///", "file:/");
  for (size_t at = 0; (at = text.find('/', at)) != std::string::npos; ++at) {
    const char before = at > 0 ? text[at - 1] : ' ';
    if (kBefore.find(before) == std::string::npos) continue;
    size_t end = kQuotes.find(before) == std::string::npos ? std::string::npos : text.find(before, at);
    if (end == std::string::npos) end = text.find_first_of(kAfter, at);
    const std::string word = text.substr(at, end - at);
    if (!word.starts_with("//") && word.find('/', 1) != std::string::npos)
      text.replace(at, word.size(), without_folders(word));
  }
}

// firstdiff's own messages give a token as "token 17".
void hide_tokens(std::string& text) {
  constexpr std::string_view kWord = "token ";
  for (size_t at = 0; (at = text.find(kWord, at)) != std::string::npos;) {
    at += kWord.size();
    const size_t digits = std::min(text.find_first_not_of("0123456789", at), text.size()) - at;
    if (digits > 0) text.replace(at, digits, kLeftOut);
  }
}

class Scrubber {
 public:
  explicit Scrubber(const PrivateTexts& texts) : paths_(texts.paths), values_(texts.values) {
    std::erase_if(paths_, [](const std::string& path) { return !path.starts_with('/') || path.size() < 2; });
    std::erase_if(values_, [](const std::string& value) { return value.size() < kShortestHidden; });
    // One may be part of another.
    for (auto* list : {&paths_, &values_}) std::ranges::sort(*list, std::greater(), &std::string::size);
  }

  void any_text(std::string& text) const {
    for (const std::string& path : paths_) {
      const std::string shorter = without_folders(path);
      if (shorter.size() - kLeftOut.size() < path.size()) replace_each(text, path, shorter);
    }
    shorten_any_path(text);
    hide_tokens(text);
  }

  void engine_text(std::string& text) const {
    for (const std::string& value : values_) replace_each(text, value, kLeftOut);
    any_text(text);
  }

  void engine(EngineFacts& facts) const {
    engine_text(facts.name);
    engine_text(facts.device);
  }

  // The words about a tensor are firstdiff's own.
  void finding(Finding& found) const {
    if (!found.tensor) engine_text(found.message);
    // A tap's file may be named from anywhere, and on any system.
    for (std::string* place : {&found.tapped_at, &found.last_sound_at}) {
      if (const size_t last = place->find_last_of("/\\"); last != std::string::npos)
        *place = std::string(kLeftOut) + "/" + place->substr(last + 1);
    }
  }

 private:
  std::vector<std::string> paths_, values_;
};

}  // namespace

std::string without_folders(const std::string& path) {
  if (!path.starts_with('/')) return path;
  const size_t last = path.find_last_not_of('/');
  return last == std::string::npos ? path : std::string(kLeftOut) + path.substr(path.rfind('/', last));
}

Report postable(Report report, const PrivateTexts& texts) {
  const Scrubber scrub(texts);
  const std::string whole_command = std::exchange(report.command, texts.command);
  scrub.any_text(report.command);
  if (!report.command.empty() && report.command != whole_command)
    report.command += "  # in full in report.json";
  report.prompt.clear();
  if (report.token_check) report.token_check->pieces.clear();
  report.file.clear();
  report.model = without_folders(report.model);
  scrub.engine(report.engine);
  if (auto& baseline = report.baseline) {
    for (std::string* path : {&baseline->path, &baseline->other_path}) *path = without_folders(*path);
    scrub.engine(baseline->engine);
  }
  for (Waiver& waiver : report.waivers) scrub.any_text(waiver.reason);
  for (ScenarioResult& result : report.scenarios) {
    scrub.any_text(result.reason);
    if (result.first) scrub.finding(*result.first);
    for (Finding& finding : result.divergences) scrub.finding(finding);
  }
  return report;
}

}  // namespace firstdiff

#include "core/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace firstdiff {
namespace {

// These reorder the text around them, or take no room, so that a name could be made to read as another. The
// joiners U+200C and U+200D are not among them, since Persian and emoji need those.
bool is_unseen(char32_t code) {
  constexpr std::pair<char32_t, char32_t> kRanges[]{{0x061c, 0x061c}, {0x200b, 0x200b},  {0x200e, 0x200f},
                                                    {0x202a, 0x202e}, {0x2060, 0x206f},  {0xfeff, 0xfeff},
                                                    {0xfff9, 0xfffb}, {0xe0000, 0xe007f}};
  return std::ranges::any_of(
      kRanges, [code](const auto& range) { return code >= range.first && code <= range.second; });
}

// The length of the UTF-8 character that starts `text`, or 0 if it is malformed or a control character.
size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const size_t length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > text.size()) return 0;
  char32_t code = lead & (0x7f >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr char32_t kSmallest[] = {0xa0, 0x800, 0x10000};  // U+0080 to U+009F are controls
  const bool line_break = code == 0x2028 || code == 0x2029;
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < kSmallest[length - 2] || code > 0x10ffff || line_break || surrogate || is_unseen(code)
             ? 0
             : length;
}

}  // namespace

std::string printable(std::string_view text, size_t limit) {
  std::string out;
  size_t at = 0;
  while (at < text.size() && at < limit) {
    if (const size_t length = printable_length(text.substr(at))) {
      out += text.substr(at, length);
      at += length;
    } else {
      out += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[at++]));
    }
  }
  return at < text.size() ? out + "..." : out;
}

std::string quote(std::string_view text) { return "'" + printable(text) + "'"; }

std::string percent(double share) {
  const double value = 100 * share;
  return value >= 10 && value < 1e6 ? fmt::format("{:.0f} %", value) : fmt::format("{:.2g} %", value);
}

std::string counted(int64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

std::string counted(int64_t count, std::string_view noun, std::string_view verb_for_one,
                    std::string_view verb) {
  return counted(count, noun).append(" ").append(count == 1 ? verb_for_one : verb);
}

}  // namespace firstdiff

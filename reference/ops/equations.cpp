#include "reference/ops/equations.h"

#include <fmt/format.h>

#include <cmath>

namespace firstdiff::reference::text {
namespace {

bool has_plain_frequencies(const Rope& rope) {
  const auto pairs = static_cast<double>(rope.frequencies.size());
  double pair = 0;
  for (const double frequency : rope.frequencies) {
    if (std::abs(frequency * std::pow(rope.theta, pair++ / pairs) - 1) > 1e-6) return false;
  }
  return true;
}

}  // namespace

std::string product(std::string_view name, const Linear& linear, std::string_view x) {
  const std::string sum = fmt::format("W_{} · {}{}", name, x, linear.bias.empty() ? "" : " + b");
  return linear.scale.empty() ? sum : fmt::format("({}) ⊙ its multiplier", sum);
}

std::string norm(const Norm& norm, int64_t width, std::string_view x) {
  const std::string weight = norm.weight.empty() ? ""
                             : norm.offset == 0  ? "w ⊙ "
                                                 : fmt::format("({:g} + w) ⊙ ", norm.offset);
  const std::string unit = norm.centred ? fmt::format("({0} − mean({0})) / √(var({0}) + {1:g})", x, norm.eps)
                                        : fmt::format("{0} / √(mean({0}²) + {1:g})", x, norm.eps);
  return weight + unit + (norm.bias.empty() ? "" : " + b") +
         (norm.group_size() < width ? fmt::format(", over each {} channels", norm.group_size()) : "");
}

std::string rotation(const Rope& rope, std::string_view x, int first) {
  const size_t pairs = rope.frequencies.size();
  std::string text = fmt::format(
      "{} with each head's channels {} turned by position · {:g}^(−i/{}), for i < {}", x,
      rope.interleaved ? "(2i, 2i + 1)" : fmt::format("(i, i + {})", pairs), rope.theta, pairs, pairs);
  if (first > 0) text += fmt::format(", counted from channel {}", first);
  if (!has_plain_frequencies(rope)) text += "; the model's RoPE scaling changes those frequencies";
  if (rope.context > 0) text += fmt::format("; past {} positions they change with the length", rope.context);
  if (rope.amplitude != 1) text += fmt::format("; each pair is multiplied by {:g}", rope.amplitude);
  return text;
}

std::string activated(Activation function, std::string_view x) {
  constexpr std::array kNames{"", "σ", "SiLU", "softplus", "tanh", "exp", "GELU", "GELU_tanh", "ReLU"};
  if (function == Activation::identity) return std::string(x);
  return fmt::format("{}({})", kNames.at(static_cast<size_t>(function)), x);
}

std::string times(double factor, std::string_view x) {
  return factor == 1 ? std::string(x) : fmt::format("{:g} · {}", factor, x);
}

std::string capped(double softcap, std::string_view x) {
  return softcap == 0 ? std::string(x) : fmt::format("{0:g} · tanh(({1}) / {0:g})", softcap, x);
}

std::string head_of(const HeadMap& map) {
  if (map.sources == map.heads) return "n";
  return map.tiled ? fmt::format("n mod {}", map.sources) : fmt::format("⌊n / {}⌋", map.heads / map.sources);
}

std::string attention(double scale, double softcap, const ScoreGrowth& growth, const HeadMap& map,
                      std::string_view more) {
  std::string score = times(scale, "$0[n] · $1[s, g]");
  if (growth.rate != 0) {
    score = fmt::format("(1 + {:g} · ln(1 + ⌊(position + {}) / {}⌋)) · {}", growth.rate, growth.offset,
                        growth.period, score);
  }
  return fmt::format("Σ_s softmax_s({}) · $2[s, g], for head n with g = {}, over s ≤ position{}",
                     capped(softcap, score), head_of(map), more);
}

}  // namespace firstdiff::reference::text

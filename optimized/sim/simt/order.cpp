#include "optimized/sim/order.h"

#include <charconv>
#include <cstdlib>
#include <mutex>

#include "optimized/sim/failure.h"
#include "optimized/sim/simt/picker.h"

namespace firstdiff::sim {
namespace {

std::mutex mutex;
std::optional<Order> chosen;
Picker seeds;

Order order_from_environment() {
  const char* text = std::getenv("FIRSTDIFF_SIM_ORDER");
  if (text == nullptr || *text == '\0') return {};
  if (const auto order = parse_order(text)) return *order;
  throw Failure(cudaErrorInvalidValue,
                "FIRSTDIFF_SIM_ORDER is '{}'; expected forward, reverse, shuffled or shuffled:SEED", text);
}

void choose(std::optional<Order> order) {
  chosen = order;
  seeds = Picker(order.value_or(Order{}));
}

}  // namespace

std::optional<Order> parse_order(std::string_view text) {
  if (text == "forward") return Order{Order::kForward};
  if (text == "reverse") return Order{Order::kReverse};
  if (text == "shuffled") return Order{Order::kShuffled};
  constexpr std::string_view kPrefix = "shuffled:";
  if (!text.starts_with(kPrefix)) return std::nullopt;
  Order order{Order::kShuffled};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + kPrefix.size(), end, order.seed);
  if (error != std::errc{} || stop != end) return std::nullopt;
  return order;
}

void set_order(std::optional<Order> order) {
  const std::lock_guard lock(mutex);
  choose(order);
}

Picker next_picker() {
  const std::lock_guard lock(mutex);
  if (!chosen) choose(order_from_environment());
  return Picker({chosen->kind, seeds.random()});
}

}  // namespace firstdiff::sim

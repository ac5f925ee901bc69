#include "harness/result/moment.h"

#include <fmt/format.h>

#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

std::string describe_event(const Event& event, const Node& node) {
  std::string what(name_of(event.op.kind));
  if (node.kind == Node::eval) {
    what = node.rows() == 1 ? fmt::format("decode, position {}", node.position)
                            : fmt::format("prefill, positions {} to {}", node.position, node.length() - 1);
    if (event.op.pieces.size() > 1) what = "batched " + what;
    if (const int pads = event.op.padding.width - node.rows(); pads > 0) {
      what += fmt::format(", {} {} pad{}", event.op.padding.side == Padding::left ? "after" : "before", pads,
                          pads == 1 ? "" : "s");
    }
  }
  if (event.inner)
    what = event.op.name.empty() ? "generate: " + what
                                 : fmt::format("generate, pass '{}': {}", event.op.name, what);
  const bool idle = node.kind == Node::copy && (event.op.kind == OpKind::eval || event.op.seq != node.seq);
  if (idle) return fmt::format("{}, with sequence {} idle", what, node.seq);
  return node.seq == 0 && event.op.pieces.size() <= 1 ? what : fmt::format("{}, sequence {}", what, node.seq);
}

}  // namespace

Moment moment_of(const TraceHeader& header, const Node& node) {
  return {node.step, node.seq, node.position, node.kind == Node::eval ? node.tokens : Tokens(),
          describe_event(header.events[node.event], node)};
}

std::vector<Moment> moments_of(const TraceHeader& header, const History& history) {
  std::vector<Moment> moments;
  for (const Node& node : history.nodes()) moments.push_back(moment_of(header, node));
  return moments;
}

}  // namespace firstdiff

#include "reference/ops/ops.h"

#include <fmt/format.h>

#include <algorithm>

namespace firstdiff::reference {
namespace {

std::vector<Formula>& all_formulas() {
  static std::vector<Formula> all;
  return all;
}

}  // namespace

StageInfo& Tensors::add(Stage stage, const From& from, StageInfo info) {
  info.id = {layer, stage};
  info.role = common_role(stage);
  for (const Stage each : from) info.inputs.push_back({layer, each});
  return all.emplace_back(std::move(info));
}

StageInfo& Tensors::channels(Stage stage, const From& from, int width) {
  return add(stage, from, {.row = {width}, .axes = {"token", "channel"}});
}

StageInfo& Tensors::heads(Stage stage, const From& from, int count, int size) {
  return add(stage, from, {.row = {count, size}, .axes = {"token", "head", "size"}});
}

StageInfo& Tensors::next(Stage stage, int width) {
  channels(stage, {}, width);
  last().inputs = {previous()};
  return last();
}

StageInfo& Tensors::cache(Stage stage, Stage source, int count, int size) {
  add(stage, {source},
      {{}, StageKind::cache, {count, size}, {"position", "head", "size"}, 0, {{layer, source}}});
  is("$0 of every token so far, by position");
  return last();
}

StageInfo& Tensors::window(Stage stage, Stage source, int rows, int width) {
  add(stage, {source}, {{}, StageKind::window, {width}, {"tap", "channel"}, rows, {{layer, source}}});
  is(rows == 1 ? "$0 of the last token" : fmt::format("$0 of the last {} tokens, oldest first", rows));
  return last();
}

void Tensors::project(Stage stage, std::string_view name, const Linear& linear) {
  next(stage, linear.outputs());
  is(text::product(name, linear));
}

OwnFormula::OwnFormula(Formula formula) {
  const auto place = std::ranges::lower_bound(all_formulas(), formula.convention.name, {},
                                              [](const Formula& each) { return each.convention.name; });
  all_formulas().insert(place, std::move(formula));
}

const std::vector<Formula>& formulas() { return all_formulas(); }

}  // namespace firstdiff::reference

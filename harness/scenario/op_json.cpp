#include "harness/scenario/op_json.h"

#include <fmt/format.h>

#include <climits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/json.h"
#include "core/suggest.h"
#include "core/text.h"

namespace firstdiff {
namespace {

using nlohmann::json;

const std::vector<std::string> kOpNames{"eval", "reset", "fork", "save", "restore", "rollback", "generate"};

const json& member(const json& object, const std::string& key, const std::string& origin) {
  if (!object.is_object()) throw InputError(origin, "must be a JSON object");
  if (object.contains(key)) return object[key];
  for (const auto& other : object.items()) {
    if (const std::string hint = suggest(other.key(), {key}); !hint.empty())
      throw InputError(origin,
                       fmt::format("\"{}\" is missing, but there is {}{}", key, quote(other.key()), hint));
  }
  throw InputError(origin, fmt::format("\"{}\" is missing", key));
}

bool is_count(const json& value) { return value.is_number_integer() && value >= 0 && value <= INT_MAX; }

Tokens tokens_at(const json& object, const std::string& key, const std::string& origin) {
  Tokens tokens;
  for (const json& token : list_at(object, key, origin)) {
    if (!is_count(token)) {
      throw InputError(
          origin, fmt::format("token {} in \"{}\" is {}", printable(token.dump(), 40), key,
                              token.is_number_integer() ? "outside the vocabulary" : "not a whole number"));
    }
    tokens.push_back(token);
  }
  return tokens;
}

int seq_of(const json& object, const std::string& origin) {
  return object.contains("seq") ? count_at(object, "seq", origin) : 0;
}

std::vector<Piece> batch_of(const json& step, const std::string& origin) {
  std::vector<Piece> pieces;
  for (const json& piece : list_at(step, "batch", origin)) {
    require_keys(piece, {"seq", "tokens"}, origin);
    pieces.push_back({count_at(piece, "seq", origin), tokens_at(piece, "tokens", origin)});
  }
  return pieces;
}

Padding padding_of(const json& step, const Op& op, const std::string& origin) {
  if (!step.contains("pad")) {
    if (step.contains("width")) throw InputError(origin, R"("width" needs "pad": "left" or "right")");
    return {};
  }
  const json& side = step["pad"];
  if (side != "left" && side != "right") throw InputError(origin, R"("pad" must be "left" or "right")");
  return {side == "left" ? Padding::left : Padding::right,
          step.contains("width") ? count_at(step, "width", origin) : longest_piece(op)};
}

}  // namespace

int count_at(const json& object, const std::string& key, const std::string& origin) {
  const json& value = member(object, key, origin);
  if (!is_count(value))
    throw InputError(origin, fmt::format("\"{}\" must be a whole number, 0 or more", key));
  return value;
}

std::string text_at(const json& object, const std::string& key, const std::string& origin) {
  const json& value = member(object, key, origin);
  if (!value.is_string()) throw InputError(origin, fmt::format("\"{}\" must be a string", key));
  return value;
}

const json& list_at(const json& object, const std::string& key, const std::string& origin) {
  const json& value = member(object, key, origin);
  if (!value.is_array()) throw InputError(origin, fmt::format("\"{}\" must be a list", key));
  return value;
}

const json& steps_at(const json& object, const std::string& origin) {
  const json& steps = list_at(object, "steps", origin);
  if (steps.size() > limits::kSteps)
    throw InputError(origin, fmt::format("{} steps are over the limit of {}", steps.size(), limits::kSteps));
  return steps;
}

std::string_view name_of(OpKind kind) { return kOpNames[static_cast<size_t>(kind)]; }

json op_to_json(const Op& op) {
  json out{{"op", name_of(op.kind)}, {"seq", op.seq}};
  switch (op.kind) {
    case OpKind::eval:
      if (op.pieces.size() == 1) {
        out["seq"] = op.pieces[0].seq;
        out["tokens"] = op.pieces[0].tokens;
      } else {
        out.erase("seq");
        out["batch"] = json::array();
        for (const Piece& piece : op.pieces)
          out["batch"].push_back({{"seq", piece.seq}, {"tokens", piece.tokens}});
      }
      if (op.padding.side != Padding::none) {
        out["pad"] = op.padding.side == Padding::left ? "left" : "right";
        out["width"] = op.padding.width;
      }
      if (!op.name.empty()) out["name"] = op.name;
      break;
    case OpKind::reset:
      break;
    case OpKind::fork:
      out["from"] = op.source;
      break;
    case OpKind::save:
    case OpKind::restore:
      out["snapshot"] = op.source;
      break;
    case OpKind::rollback:
      out["count"] = op.count;
      break;
    case OpKind::generate:
      out["prompt"] = op.pieces.at(0).tokens;
      out["max_tokens"] = op.count;
      if (!op.stop.empty()) out["stop"] = op.stop;
      if (op.source != 0) out["follows"] = true;
      break;
  }
  return out;
}

Op op_from_json(const json& step, const std::string& origin) {
  const std::string name = text_at(step, "op", origin);
  const auto found = std::ranges::find(kOpNames, name);
  if (found == kOpNames.end()) {
    throw InputError(origin,
                     fmt::format("unknown op {}{}", printable(step["op"].dump()), suggest(name, kOpNames)));
  }
  Op op{static_cast<OpKind>(found - kOpNames.begin()), seq_of(step, origin)};
  switch (op.kind) {
    case OpKind::eval:
      if (step.contains("batch")) {
        require_keys(step, {"op", "batch", "name", "pad", "width"}, origin);
        op.pieces = batch_of(step, origin);
        if (!op.pieces.empty()) op.seq = op.pieces[0].seq;
      } else {
        require_keys(step, {"op", "seq", "tokens", "batch", "name", "pad", "width"}, origin);
        op.pieces = {{op.seq, tokens_at(step, "tokens", origin)}};
      }
      op.padding = padding_of(step, op, origin);
      if (step.contains("name")) op.name = text_at(step, "name", origin);
      break;
    case OpKind::reset:
      require_keys(step, {"op", "seq"}, origin);
      break;
    case OpKind::fork:
      require_keys(step, {"op", "seq", "from"}, origin);
      op.source = count_at(step, "from", origin);
      break;
    case OpKind::save:
    case OpKind::restore:
      require_keys(step, {"op", "seq", "snapshot"}, origin);
      op.source = count_at(step, "snapshot", origin);
      break;
    case OpKind::rollback:
      require_keys(step, {"op", "seq", "count"}, origin);
      op.count = count_at(step, "count", origin);
      break;
    case OpKind::generate:
      require_keys(step, {"op", "seq", "prompt", "max_tokens", "stop", "follows"}, origin);
      op.pieces = {{op.seq, tokens_at(step, "prompt", origin)}};
      op.count = count_at(step, "max_tokens", origin);
      if (step.contains("stop")) op.stop = tokens_at(step, "stop", origin);
      if (step.contains("follows")) {
        if (!step["follows"].is_boolean()) throw InputError(origin, R"("follows" must be true or false)");
        op.source = step["follows"].get<bool>() ? 1 : 0;
      }
      break;
  }
  return op;
}

json event_to_json(const Event& event) {
  json out = op_to_json(event.op);
  if (event.recomputed_from) out["recomputed_from"] = *event.recomputed_from;
  if (event.op.kind == OpKind::generate) out["generated"] = event.generated;
  return out;
}

Event event_from_json(const json& step, const std::string& origin) {
  const std::string name = text_at(step, "op", origin);
  Event event;
  json op = step;
  if (name == "rollback") {
    require_keys(step, {"op", "seq", "count", "recomputed_from"}, origin);
    if (op.erase("recomputed_from") > 0) event.recomputed_from = count_at(step, "recomputed_from", origin);
  } else if (name == "generate") {
    event.generated = tokens_at(step, "generated", origin);
    op.erase("generated");
  }
  event.op = op_from_json(op, origin);
  return event;
}

}  // namespace firstdiff

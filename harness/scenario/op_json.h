// The JSON spelling of a step, shared by scenario files, dump manifests and traces.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "harness/scenario/history.h"

namespace firstdiff {

std::string_view name_of(OpKind kind);

// Readers throw InputError, starting with `origin`.
nlohmann::json op_to_json(const Op& op);
Op op_from_json(const nlohmann::json& step, const std::string& origin);

// An op with what the engine said about it. The step number is the caller's business.
nlohmann::json event_to_json(const Event& event);
Event event_from_json(const nlohmann::json& step, const std::string& origin);

// object[key], which must be there and have that type.
int count_at(const nlohmann::json& object, const std::string& key, const std::string& origin);  // 0 or more
std::string text_at(const nlohmann::json& object, const std::string& key, const std::string& origin);
const nlohmann::json& list_at(const nlohmann::json& object, const std::string& key,
                              const std::string& origin);
// The list "steps", within its limit.
const nlohmann::json& steps_at(const nlohmann::json& object, const std::string& origin);

}  // namespace firstdiff

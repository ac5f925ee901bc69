// The reference for the families that core/model/ loads.
#pragma once

#include "reference/reference.h"
#include "reference/schema.h"

namespace firstdiff::reference {

class Builtin : public Reference {
 public:
  explicit Builtin(Model model);

  const Model& model() const { return model_; }

  Matrix embed(Pass& pass, std::span<const int32_t> tokens) const override;
  Matrix layer(Pass& pass, int index, const Matrix& input) const override;
  Matrix final_norm(Pass& pass, const Matrix& h) const override;
  Matrix head(Pass& pass, const Matrix& x) const override;
  std::vector<int32_t> greedy(const std::vector<int32_t>& prompt, int count) const override;
  std::map<TensorId, std::string> equations() const override;
  void follow(size_t convention, Site site, Edits::Subject subject) const override;
  std::vector<std::string> assumed_for(std::string_view traced) const override;

 private:
  Model model_;
};

// Follows one of builtin_conventions() in another reference. Some need a Model, and those do nothing.
void follow_anywhere(const std::string& convention, Site site, Edits::Subject subject);

}  // namespace firstdiff::reference

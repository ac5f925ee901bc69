// What the judge replays: a schema, and blocks that are written as calls on a Pass.
//
//   h = embed(tokens);   h = layer(i, h) for each layer;   logits = head(final_norm(h))
#pragma once

#include <span>

#include "core/schema.h"
#include "reference/pass.h"

namespace firstdiff {

// Blocks run on several threads at once, each with its own Pass. A block must make the same calls in the same
// order whatever the values, since the order seeds the noise, and it must tap every tensor of its schema.
class Reference : public ModelFacts {
 public:
  using Matrix = reference::Matrix;

  explicit Reference(ModelFacts facts) : ModelFacts(std::move(facts)) {}
  virtual ~Reference() = default;

  virtual Matrix embed(reference::Pass& pass, std::span<const int32_t> tokens) const = 0;
  virtual Matrix layer(reference::Pass& pass, int index, const Matrix& h) const = 0;
  virtual Matrix final_norm(reference::Pass& pass, const Matrix& h) const = 0;
  virtual Matrix head(reference::Pass& pass, const Matrix& x) const = 0;

  // Changes an operation as conventions[convention] says.
  virtual void follow(size_t /*convention*/, reference::Site, reference::Edits::Subject) const {}
  // The conventions that held without being declared when a trace with this fingerprint was written.
  virtual std::vector<std::string> assumed_for(std::string_view /*fingerprint*/) const { return {}; }
};

}  // namespace firstdiff

// What the judge replays: a schema, and blocks that are written as calls on a Pass.
//
//   h = embed(tokens);   h = layer(i, h) for each layer;   logits = head(final_norm(h))
#pragma once

#include <memory>
#include <span>

#include "core/interrupt.h"
#include "core/schema.h"
#include "reference/pass.h"

namespace firstdiff {

// One node of the history that is to be replayed. Its place among the others is the id of its segments.
struct Step {
  int parent = -1;
  std::vector<int32_t> tokens;  // there may be none
};

// Blocks run on several threads at once, each with its own Pass. A block must make the same calls in the same
// order whatever the values, since the order seeds the noise, and it must tap every tensor of its schema that
// is wanted.
class Reference : public ModelFacts {
 public:
  using Matrix = reference::Matrix;

  explicit Reference(ModelFacts facts) : ModelFacts(std::move(facts)) {}
  virtual ~Reference() = default;

  virtual Matrix embed(reference::Pass& pass, std::span<const int32_t> tokens) const = 0;
  virtual Matrix layer(reference::Pass& pass, int index, const Matrix& h) const = 0;
  virtual Matrix final_norm(reference::Pass& pass, const Matrix& h) const = 0;
  virtual Matrix head(reference::Pass& pass, const Matrix& x) const = 0;

  // The likeliest tokens to follow a prompt.
  virtual std::vector<int32_t> greedy(const std::vector<int32_t>& prompt, int count) const = 0;

  // A reference that must know the whole history returns the one that replays it. Its schema may have more
  // states. `narrow` says whether the engine has activations of 16 bits.
  virtual std::shared_ptr<const Reference> prepared_for(std::span<const Step>, bool /*narrow*/,
                                                        const Progress&) const {
    return nullptr;
  }
  virtual std::string remark() const { return {}; }  // what that preparation found, for the report
  // Whether it computes only what leads to the stages that are wanted.
  virtual bool is_lazy() const { return false; }
  virtual bool chooses(int /*layer*/) const { return false; }  // by Taps::choose
  // What each tensor is, in terms of its inputs and with this model's settings, such as "input + mixer_out".
  // It is for people to read, and is empty for a model that has a source to show instead.
  virtual std::map<TensorId, std::string> equations() const { return {}; }
  // The file, the number and the text of the line that a site stands for, if the model has a source.
  virtual std::string source_of(int /*step*/, int /*layer*/, reference::Site) const { return {}; }

  // Changes an operation as conventions[convention] says.
  virtual void follow(size_t /*convention*/, reference::Site, reference::Edits::Subject) const {}
  // The conventions that held without being declared when a trace with this fingerprint was written.
  virtual std::vector<std::string> assumed_for(std::string_view /*fingerprint*/) const { return {}; }
};

}  // namespace firstdiff

// The reference, run on the trace's tokens but on none of its values. It shows how far the engine's errors
// have added up, and can write a trace of its own. It has the model's own formulas; beside it goes one more
// run for each declared convention, to measure what that changes.
#pragma once

#include "harness/judge/case.h"
#include "harness/result/measure.h"

namespace firstdiff {

class FreeRun : private reference::Taps, private reference::Edits {
 public:
  FreeRun(const Evidence& evidence, TraceSink* sink);

  bool writes() const { return sink_ != nullptr; }
  // Takes the windows in the judge's order. It touches no file, so any thread may call it.
  Matrix run(const Case& c);
  void flush();  // hands the sink what `run` has made
  void finish();

  // The relative L2 error of a traced tensor that `run` has seen.
  std::optional<double> drift(int node, TensorId id) const;
  // Once the layers have run: the largest relative L2 change of a token's last hidden state.
  // `declared` is one of Evidence::conventions.
  double effect_of(size_t declared) const;

 private:
  FreeRun(const Evidence& evidence, size_t convention);

  struct Pending {
    TensorKey key;
    std::shared_ptr<const Tensor> tensor;  // which the steps that append to one cache share
    Index rows;                            // of the tensor, from its first
    Index first = 0, total = 0;            // of an activation, which a long step gives in pieces
  };

  void edit(reference::Site site, Subject subject) override;
  bool wants(Stage stage) const override;
  bool tap(Stage stage, Matrix& value) override;
  Matrix earlier(TensorId id) override;
  Matrix load(Stage state, const reference::Segment& segment) override;
  bool store(Stage state, const reference::Segment& segment, Matrix& value) override;
  reference::Block append(Stage state, const reference::Segment& segment, Matrix rows) override;
  std::shared_ptr<const Tensor> for_sink(TensorId id, const reference::Block& rows) const;
  void write(int node, Stage stage, const reference::Block& rows, Index first, Index total);
  void write_appended(StateKey key);

  const Evidence& evidence_;
  TraceSink* sink_;
  std::optional<size_t> convention_;  // that this run follows
  std::map<size_t, std::unique_ptr<FreeRun>> beside_;
  std::vector<Matrix> residuals_;  // by node
  std::map<StateKey, Matrix> states_;
  std::map<StateKey, std::vector<int>> unwritten_;  // the nodes whose cache is the first rows of that state
  std::map<std::pair<int, TensorId>, Matrix> read_later_;
  std::map<std::pair<int, TensorId>, ErrorSums> drifts_;
  std::vector<Pending> pending_;
  const Case* case_ = nullptr;
  std::vector<reference::Segment> segments_;
};

}  // namespace firstdiff

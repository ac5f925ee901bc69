// How far one tensor is from what was expected: a few figures for each, and a picture for some.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/stage.h"

namespace firstdiff {

// A score is in units of rounding noise. Above this, or NaN, a tensor has diverged.
constexpr double kAlarm = 4;

// Orders NaN above every number.
inline bool is_worse(double a, double b) { return std::isnan(a) ? !std::isnan(b) : a > b; }

// Sums over the elements of a tensor, which may come in parts. Equal infinities count as no error.
struct ErrorSums {
  double max_abs = 0;  // NaN if any error is
  double error = 0;    // Σ (actual - expected)²
  double actual = 0;   // Σ actual²
  double expected = 0;

  static ErrorSums of(std::span<const double> actual, std::span<const double> expected);
  ErrorSums& operator+=(const ErrorSums& other);
  double relative_l2() const;
  double cosine_gap() const;  // 1 - cosine, which keeps its digits where the cosine is nearly 1
};

// One compared tensor. A long run has some 300,000.
struct Measured {
  enum Status : uint8_t { pass, diverged, waived };

  int moment = 0;  // an index into ScenarioResult::moments
  TensorId id;
  Status status = pass;
  float score = 0;
  float max_abs = 0, relative_l2 = 0, cosine_gap = 0;
  std::optional<float> accumulated;  // relative L2 against the free-running reference

  static Measured of(int moment, TensorId id, Status status, double score, const ErrorSums& sums);
};

// These look at the tensors of one moment. The first gives the layers that show a stage, if there are several
// and it diverges in all. The second counts the layers that show anything, if something diverges in each.
std::vector<int> layers_alike(std::span<const Measured> tensors, int moment, Stage stage);
std::optional<int> layers_all_diverging(std::span<const Measured> tensors, int moment);

// Row-major values beside the expected ones.
struct ValuePair {
  std::span<const double> actual, expected;
  std::span<const double> variance;  // of each element's rounding noise; may be empty
  int64_t width = 1;
  int64_t head_width = 1;  // equal to `width` where there are no heads
  int64_t first_row = 0;   // the position of row 0 for an activation; 0 for a state
};

struct RowRun {
  int64_t first = 0, end = 0;

  bool operator==(const RowRun&) const = default;
};

struct CacheRows {
  static constexpr size_t kMostRuns = 64;

  int64_t rows = 0;
  RowRun due;                   // the rows that this step had to write
  std::vector<RowRun> written;  // those that it changed; the last run takes in any beyond kMostRuns
};

// `before` and `after` are the engine's whole cache, and either may be the longer; absent rows count as zero.
CacheRows cache_rows(std::span<const double> before, std::span<const double> after, int64_t width,
                     RowRun due);

// Errors are in units of σ where `in_noise`, else absolute. NaN counts as infinity. A bin holds its largest.
struct Detail {
  static constexpr int64_t kRowBins = 32, kColumnBins = 64, kHeadBins = 128;
  static constexpr size_t kWorst = 8;

  struct Element {
    int64_t row = 0, column = 0;  // `row` counts from first_row
    double actual = 0, expected = 0, error = 0;
  };

  int moment = 0;
  TensorId id;
  bool in_noise = false;
  int64_t first_row = 0, rows = 0, width = 0, head_width = 0;
  int64_t rows_per_bin = 1, columns_per_bin = 1, heads_per_bin = 1;
  std::vector<float> grid;     // [row bin, column bin]
  std::vector<float> heads;    // by head bin, the worst RMS over one row's head; empty with no heads
  std::vector<Element> worst;  // the worst first
  std::optional<CacheRows> cache;

  static Detail of(const ValuePair& values);
};

// Chooses the tensors that get a Detail, whatever order they come in: for each name its earliest divergence
// and its worst pass, and the earliest kMostRepeats of the other divergences.
class DetailKeeper {
 public:
  static constexpr size_t kMostRepeats = 256;

  // Calls `make` only if the tensor is one to keep so far. The same tensor offered again replaces the first
  // offer if its score is higher.
  void offer(const Measured& tensor, const std::function<Detail()>& make);
  std::vector<Detail> take() &&;  // divergences first

 private:
  struct Kept {
    float score = 0;
    Detail detail;
  };
  using Place = std::pair<int, TensorId>;

  std::map<TensorId, Kept> earliest_, worst_pass_;
  std::map<Place, Kept> repeats_;
};

}  // namespace firstdiff

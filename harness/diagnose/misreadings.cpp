#include "harness/diagnose/misreadings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace firstdiff {
namespace {

struct Place {
  int64_t row, column;
};

// Reads single values of a matrix. It takes each run of a row apart once, when it is first asked for, and
// keeps one row. A place outside the matrix is taken for the nearest inside.
class ValueReader {
 public:
  explicit ValueReader(const TensorView& matrix)
      : matrix_(matrix), rows_(matrix.rows()), width_(matrix.shape.back()), runs_(width_ / kRun + 1) {}

  const QuantisedValue& operator[](Place at) {
    at = {std::clamp<int64_t>(at.row, 0, rows_ - 1), std::clamp<int64_t>(at.column, 0, width_ - 1)};
    Run& run = runs_[at.column / kRun];
    if (const int64_t first = at.column / kRun * kRun; at.row != run.row) {
      run.row = at.row;
      run.values.resize(std::min(kRun, width_ - first));
      matrix_.take_apart(at.row, first, run.values);
    }
    return run.values[at.column % kRun];
  }

 private:
  static constexpr int64_t kRun = 256;  // whole blocks of any type
  struct Run {
    int64_t row = -1;
    std::vector<QuantisedValue> values;
  };

  const TensorView& matrix_;
  int64_t rows_, width_;
  std::vector<Run> runs_;
};

// How a matrix is cut into groups. It is worked out for each matrix, as one rival may see several.
struct Layout {
  explicit Layout(const TensorView& matrix)
      : form(*matrix.quantisation()),
        rows(matrix.rows()),
        width(matrix.shape.back()),
        group(form.group > 0 ? form.group : width),
        group_rows(form.group_rows > 0 ? form.group_rows : rows),
        across((width + group - 1) / group),
        down((rows + group_rows - 1) / group_rows) {
    for (int64_t column = std::ssize(form.groups) - 1; column >= 0; --column) {
      member.resize(std::max<size_t>(member.size(), form.groups[column] + 1));
      member[form.groups[column]] = column;
    }
  }

  int64_t group_of(int64_t column) const {
    return form.groups.empty() ? column / group : form.groups[column];
  }
  int64_t column_in(int64_t index) const {
    return member.empty() ? index * group : member[std::clamp<int64_t>(index, 0, std::ssize(member) - 1)];
  }
  // Scales lie row after row, and these go by their place in that order.
  int64_t flat(Place at) const { return at.row / group_rows * across + group_of(at.column); }
  Place in_flat(int64_t index) const {
    index = std::clamp<int64_t>(index, 0, across * down - 1);
    return {index / across * group_rows, column_in(index % across)};
  }

  const Quantisation& form;
  int64_t rows, width, group, group_rows, across, down;
  std::vector<int64_t> member;  // a column of each group, where they are reordered
};

// A misreading takes a value's own factors, and those of the value at another place.
using Source = std::function<Place(const Layout&, Place)>;
using Blend = std::function<double(const QuantisedValue& own, const QuantisedValue& other)>;

class Misread : public Codec {
 public:
  Misread(TensorView matrix, Source source, Blend blend)
      : matrix_(std::move(matrix)), layout_(matrix_), source_(std::move(source)), blend_(std::move(blend)) {}

  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    ValueReader own(matrix_), others(matrix_);
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      const Place at{line, first + i};
      const QuantisedValue& value = own[at];
      out[i] = blend_(value, source_ ? others[source_(layout_, at)] : value);
    }
  }
  // The engine would dequantise these in the same way, so they keep the noise of that.
  const Quantisation* quantisation() const override { return &layout_.form; }

 private:
  TensorView matrix_;
  Layout layout_;
  Source source_;
  Blend blend_;
};

struct Misreadings : std::vector<Misreading> {
  void add(Cause cause, std::string how, Source source, Blend blend) {
    push_back(
        {cause, std::move(how),
         [source = std::move(source), blend = std::move(blend)](const TensorView& matrix) {
           return TensorView{DType::f64, matrix.shape, {}, std::make_shared<Misread>(matrix, source, blend)};
         }});
  }

  void add_levels(Cause cause, std::string how, std::function<double(double)> change) {
    add(cause, std::move(how), {},
        [change = std::move(change)](const QuantisedValue& v, const QuantisedValue&) {
          return v.scale * change(v.level) + v.offset;
        });
  }
};

double zero_point_of(const QuantisedValue& value) {
  return value.scale == 0 ? 0 : -value.offset / value.scale;
}

void add_zero_points(Misreadings& all, const Quantisation& form) {
  if (form.has_offsets || form.has_zero_points) {
    all.add(form.has_offsets ? Cause::term_dropped : Cause::zero_point,
            form.has_offsets ? "without each block's offset" : "without their zero points", {},
            [](const QuantisedValue& v, const QuantisedValue&) { return v.scale * v.level; });
    all.add(Cause::zero_point, "with the offset's sign reversed", {},
            [](const QuantisedValue& v, const QuantisedValue&) { return v.scale * v.level - v.offset; });
  }
  if (form.kind != Quantisation::integers) return;
  const double lowest = form.levels.front(), half = std::floor(static_cast<double>(form.levels.size()) / 2);
  all.add_levels(Cause::zero_point, "with a zero point that is one too low", [](double q) { return q + 1; });
  all.add_levels(Cause::zero_point, "with a zero point that is one too high", [](double q) { return q - 1; });
  all.add_levels(Cause::zero_point, fmt::format("with a zero point that is {} too low", half),
                 [=](double q) { return q + half; });
  all.add_levels(Cause::zero_point, fmt::format("with a zero point that is {} too high", half),
                 [=](double q) { return q - half; });
  all.add_levels(Cause::zero_point,
                 "with their top bit inverted: two's complement and an offset are mixed up",
                 [=](double q) { return q - lowest < half ? q + half : q - half; });
  all.add_levels(Cause::zero_point,
                 lowest < 0 ? "as unsigned, though they are signed" : "as signed, though they are unsigned",
                 [=](double q) { return q < 0       ? q + 2 * half
                                        : q >= half ? q - 2 * half
                                                    : q; });
  if (form.has_zero_points) {
    all.add(
        Cause::zero_point, "as if they were symmetric, without their own zero points", {},
        [=](const QuantisedValue& v, const QuantisedValue&) { return v.scale * (v.level - lowest - half); });
  }
}

void add_codes(Misreadings& all, const Quantisation& form) {
  const double lowest = form.levels.front(), count = std::ssize(form.levels);
  if (form.kind == Quantisation::integers && count > 4) {
    const double low = count > 16 ? 16 : 4;  // the part that formats store apart from the rest
    for (const double top : {0.0, count - low}) {
      all.add_levels(Cause::term_dropped, fmt::format("with only their low {} bits", std::log2(low)),
                     [=](double q) { return lowest + top + std::fmod(q - lowest, low); });
    }
  }
  if (form.kind == Quantisation::table && count > 2) {
    const auto code_of = [levels = form.levels](double q) {
      return static_cast<double>(std::ranges::lower_bound(levels, q) - levels.begin());
    };
    for (const double step :
         {1.0, -2 * lowest / count, 256 / count, (form.levels.back() - lowest) / (count - 1)}) {
      for (const double first : {-count / 2 * step, lowest}) {
        all.add_levels(Cause::layout, "as evenly spaced levels, without their table",
                       [=](double q) { return first + step * code_of(q); });
      }
    }
  }
  // e4m3's largest value in its other kind, and the range of a type with one bit less.
  const double most = form.levels.back();
  for (const double limit : {most == 448 ? 240.0 : 0,
                             form.kind == Quantisation::integers && count > 16 ? std::floor(most / 2) : 0}) {
    if (limit > 0)
      all.add_levels(Cause::saturation, fmt::format("with their levels clipped at {}", limit),
                     [=](double q) { return std::clamp(q, -limit, limit); });
  }
}

// The place in a run from which place i is filled, if its halves are interleaved, or the reverse.
int64_t shuffled(int64_t i, int64_t run, bool back) {
  const int64_t at = i % run;
  return i - at + (back ? at % (run / 2) * 2 + at / (run / 2) : at % 2 * (run / 2) + at / 2);
}

void add_orders(Misreadings& all, const Quantisation& form) {
  std::vector<std::pair<std::string, std::function<int64_t(int64_t)>>> orders{
      {"with the two halves of each byte swapped", [](int64_t i) { return i ^ 1; }},
      {"with the two halves of each byte swapped", [](int64_t i) { return i ^ 8; }},
      {"with the two halves of each byte swapped", [](int64_t i) { return i ^ 16; }},
      {"with the two halves of each byte swapped", [](int64_t i) { return i ^ 32; }},
      {"in reverse order within each run of 4", [](int64_t i) { return i ^ 3; }},
      {"in reverse order within each run of 8", [](int64_t i) { return i ^ 7; }},
      {"with the bytes of each word reversed", [](int64_t i) { return i ^ 6; }}};
  for (const int64_t run : {8, 16, 32, 64}) {
    for (const bool back : {false, true}) {
      orders.emplace_back(fmt::format("in the wrong order within each block of {}", run),
                          [=](int64_t i) { return shuffled(i, run, back); });
    }
  }
  const Blend other_level = [](const QuantisedValue& v, const QuantisedValue& other) {
    return v.scale * other.level + v.offset;
  };
  const Blend other_nibble = [lowest = form.levels.front()](const QuantisedValue& v,
                                                            const QuantisedValue& other) {
    return v.scale * (v.level - std::fmod(v.level - lowest, 16) + std::fmod(other.level - lowest, 16)) +
           v.offset;
  };
  for (const auto& [how, order] : orders) {
    const Source along = [order = order](const Layout&, Place at) { return Place{at.row, order(at.column)}; };
    all.add(Cause::layout, how, along, other_level);
    if (form.kind == Quantisation::integers && form.levels.size() > 16 && form.levels.size() < 256)
      all.add(Cause::layout, how, along, other_nibble);
    // AWQ packs eight rows into a word, and AWQ and GPTQ both pack their zero points so.
    if (!form.has_zero_points || order(0) > 7 || order(1) > 7 || order(7) > 7) continue;
    const Source across = [order = order](const Layout&, Place at) {
      return Place{order(at.row), at.column};
    };
    all.add(Cause::layout, how + ", across rows", across, other_level);
    all.add(Cause::layout, how + ", across rows, and so are their zero points", across,
            [](const QuantisedValue& v, const QuantisedValue& other) {
              return v.scale * (other.level - zero_point_of(other));
            });
    all.add(Cause::layout, "with their zero points " + how, across,
            [](const QuantisedValue& v, const QuantisedValue& other) {
              return v.scale * (v.level - zero_point_of(other));
            });
  }
}

void add_scales(Misreadings& all, const Quantisation& form) {
  const auto add = [&](Cause cause, const std::string& whose, const Source& source) {
    all.add(cause, "with the scale of " + whose, source,
            [zero = form.has_zero_points](const QuantisedValue& v, const QuantisedValue& other) {
              return zero ? other.scale * (v.level - zero_point_of(v)) : other.scale * v.level + v.offset;
            });
    if (!form.has_offsets && !form.has_zero_points) return;
    all.add(cause, "with the scale and the offset of " + whose, source,
            [](const QuantisedValue& v, const QuantisedValue& other) {
              return other.scale * v.level + other.offset;
            });
  };
  // `pick` takes a group's number in its row, and their count.
  const auto in_row = [&](const std::string& whose, const std::function<int64_t(int64_t, int64_t)>& pick) {
    add(Cause::block_scale, whose, [pick](const Layout& l, Place at) {
      return Place{at.row, l.column_in(pick(l.group_of(at.column), l.across))};
    });
  };
  if (form.group == 0 && form.group_rows == 0) return;
  for (const int step : {-1, 1}) {
    const std::string block = step < 0 ? "the block before" : "the next block",
                      row = step < 0 ? "the row before" : "the next row";
    add(Cause::block_scale, row, [=](const Layout& l, Place at) {
      return Place{at.row + step * l.group_rows, at.column};
    });
    if (form.group == 0) continue;
    add(Cause::block_scale, block, [=](const Layout& l, Place at) { return l.in_flat(l.flat(at) + step); });
    in_row(block, [=](int64_t g, int64_t) { return g + step; });
    in_row(block, [=](int64_t g, int64_t count) { return (g + step + count) % count; });
    if (const int64_t run = 256 / form.group; run > 2) {  // K-quants keep the scales of 256 columns together
      in_row(block, [=](int64_t g, int64_t) { return g / run * run + (g + step + run) % run; });
      in_row(block, [=](int64_t g, int64_t) {
        return g / run * run + std::clamp<int64_t>(g % run + step, 0, run - 1);
      });
    }
  }
  add(Cause::block_scale, "the first row", [](const Layout&, Place at) { return Place{0, at.column}; });
  if (form.group == 0) return;
  in_row("the neighbouring block", [](int64_t g, int64_t count) { return (g ^ 1) < count ? g ^ 1 : g; });
  in_row("the row's first block", [](int64_t, int64_t) { return 0; });
  in_row("the first of each two blocks", [](int64_t g, int64_t) { return g / 2 * 2; });
  in_row("a group twice as long", [](int64_t g, int64_t) { return g / 2; });
  add(Cause::block_scale, "another block: the two axes of the scales are swapped",
      [](const Layout& l, Place at) {
        return l.in_flat(l.group_of(at.column) * l.down + at.row / l.group_rows);
      });
  add(Cause::block_scale, "another block: the two axes of the scales are swapped",
      [](const Layout& l, Place at) {
        return l.in_flat(l.flat(at) % l.down * l.across + l.flat(at) / l.down);
      });
  if (form.groups.empty()) return;
  add(Cause::layout, "the wrong group: act-order's g_idx is ignored", [](const Layout& l, Place at) {
    return Place{at.row, l.column_in(at.column / l.group)};
  });
}

// A kernel for act-order sorts the columns by group, and must then sort its input too.
Misreading unsorted_input() {
  return {
      Cause::layout, "with their columns sorted by group, while the input keeps its order",
      [](const TensorView& matrix) {
        const std::vector<int32_t>& groups = matrix.quantisation()->groups;
        std::vector<int64_t> sorted(matrix.shape.back());
        std::iota(sorted.begin(), sorted.end(), 0);
        if (!groups.empty())
          std::ranges::stable_sort(sorted, {}, [&](int64_t column) { return groups[column]; });
        const Source source = [sorted](const Layout&, Place at) { return Place{at.row, sorted[at.column]}; };
        const Blend other = [](const QuantisedValue&, const QuantisedValue& value) { return value.value(); };
        return TensorView{DType::f64, matrix.shape, {}, std::make_shared<Misread>(matrix, source, other)};
      }};
}

}  // namespace

std::vector<Misreading> misreadings_of(const Quantisation& form) {
  Misreadings all;
  add_zero_points(all, form);
  add_codes(all, form);
  add_orders(all, form);
  add_scales(all, form);
  if (!form.groups.empty()) all.push_back(unsorted_input());
  return all;
}

}  // namespace firstdiff

// The stored tensors of one quantised matrix, and the checks that every method makes of them.
#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/formats/checkpoint.h"
#include "core/quantised/scaled.h"

namespace firstdiff::loader {

// A tensor that has been taken out of its checkpoint.
struct Piece {
  std::string name, type;  // the type as safetensors spells it
  Shape shape;
  std::span<const std::byte> bytes;
  size_t file = 0;
};

// The weights that share a scale; 0 for all of that axis.
struct GroupShape {
  int64_t rows = 1, columns = 0;

  static constexpr GroupShape tensor() { return {0, 0}; }
  static constexpr GroupShape channel() { return {1, 0}; }
  bool operator==(const GroupShape&) const = default;
};

// Matrices that are quantised alike share their description, of which a large model would have 100,000.
using Descriptions = std::map<std::tuple<std::string, int, int, int, std::optional<double>>,
                              std::shared_ptr<const Quantisation>>;

std::string type_of(const StoredTensor& tensor);  // as safetensors spells it

// Every failure is an InputError that names a file and a tensor.
class QuantisedModule {
 public:
  // The names of the module's tensors are `stem` and a suffix. `codes` is the full name of one of them.
  QuantisedModule(Checkpoint& folder, Descriptions& descriptions, std::string stem, const std::string& codes);

  ScaledMatrix matrix;
  std::optional<double> input_scale;
  std::vector<int32_t> column_groups;  // empty if they are in order

  const Piece& codes() const { return codes_; }
  std::string path() const { return stem_.substr(0, stem_.size() - 1); }
  bool has(std::string_view suffix) const;
  const StoredTensor* peek(std::string_view suffix) const;
  std::optional<Piece> take_if_there(std::string_view suffix);
  Piece take(std::string_view suffix);
  void drop(std::initializer_list<std::string_view> suffixes);  // which do not change the weights

  [[noreturn]] void fail(const Piece& piece, const std::string& cause) const;
  void require_type(const Piece& piece, std::initializer_list<std::string_view> types) const;
  void require_shape(const Piece& piece, const Shape& shape) const;
  std::vector<int64_t> integers(const Piece& piece) const;
  GroupNumbers numbers(const Piece& piece) const;  // of a floating-point type; U8 stands for e8m0

  void merge_blocks(int64_t size);  // the codes' last axis, of this size, becomes a part of the one before
  // For codes that are packed by rows. Without `columns`, they fill their rows.
  void read_codes(ScaledMatrix::Code code, int bits, std::optional<int64_t> columns = {});
  bool fits(const Piece& scales, GroupShape group) const;
  // Takes the one of `allowed` that fits, for codes that are packed by rows.
  void read_scales(const Piece& scales, const std::vector<GroupShape>& allowed);
  void read_global_scale(std::string_view suffix, bool divides);
  void read_column_groups(const Piece& indices);
  void read_input_scale(std::string_view suffix, bool is_needed = false);

  // Puts the matrix into the checkpoint, under `name` or else as the module's weight.
  void finish(const std::string& label, const std::string& name = "");

 private:
  Piece extract(const std::string& name);

  Checkpoint& folder_;
  Descriptions& descriptions_;
  std::string stem_;
  Piece codes_;
  bool is_stack_ = false;
};

// The values of a tensor of scales. Throws InputError unless they are all positive.
std::vector<double> positive_values(const Checkpoint& folder, const std::string& name);

}  // namespace firstdiff::loader

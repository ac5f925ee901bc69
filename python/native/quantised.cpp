#include "python/native/quantised.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "core/model/quantised_folder.h"
#include "core/model/rearranged.h"
#include "core/model/weights.h"

namespace firstdiff::python {
namespace {

using RowNumbers = pybind11::array_t<int64_t, pybind11::array::c_style | pybind11::array::forcecast>;

// A folder of any family. The rows of all its quantised matrices are numbered in one sequence.
class QuantisedFolder {
 public:
  explicit QuantisedFolder(const std::string& path) : folder_(read_hf_folder(path)) {
    loader::join_quantised_tensors(folder_);
    loader::restore_taps(folder_);
    for (const auto& [name, tensor] : folder_.tensors) {
      const TensorView& view = tensor.view;
      if (!view.codec) {
        plain.emplace(name, pybind11::bytes(folder_.files[tensor.file].string()));
        continue;
      }
      const int64_t rows = element_count(view.shape) / view.shape.back();
      quantised.emplace(name, std::tuple(view.shape, starts_.back(), view.quantisation()->name));
      matrices_.push_back({view.dtype, {rows, view.shape.back()}, {}, view.codec});
      starts_.push_back(starts_.back() + rows);
    }
  }

  std::map<std::string, pybind11::bytes> plain;  // the file of each
  std::map<std::string, std::tuple<Shape, int64_t, std::string>>
      quantised;  // with the first row and the format

  bool has_moved_taps() const { return folder_.had_moved_taps; }

  // It has the shape of `numbers`, and one more axis.
  TensorView view(const RowNumbers& numbers) const {
    std::vector<TensorView> pieces;
    const int64_t* all = numbers.data();
    for (int64_t first = 0, end = 0; first < numbers.size(); first = end) {
      if (all[first] < 0 || all[first] >= starts_.back()) throw pybind11::index_error("no such row");
      const size_t index = std::ranges::upper_bound(starts_, all[first]) - starts_.begin() - 1;
      for (end = first + 1; end < numbers.size(); ++end) {
        if (all[end] != all[end - 1] + 1 || all[end] == starts_[index + 1]) break;
      }
      pieces.push_back(matrices_[index].slice_rows(all[first] - starts_[index], end - first));
      if (pieces.back().shape[1] != pieces[0].shape[1])
        throw pybind11::value_error("the rows differ in length");
    }
    TensorView joined = pieces.size() == 1 ? pieces[0] : loader::joined_rows(std::move(pieces)).weight;
    joined.shape.erase(joined.shape.begin());
    joined.shape.insert(joined.shape.begin(), numbers.shape(), numbers.shape() + numbers.ndim());
    return joined;
  }

  pybind11::array_t<double> decode(const RowNumbers& numbers) const {
    const TensorView rows = view(numbers);
    pybind11::array_t<double> values(rows.shape);
    const int64_t width = rows.shape.back();
    for (int64_t row = 0; row < numbers.size(); ++row)
      rows.decode(row, 0, {values.mutable_data() + row * width, static_cast<size_t>(width)});
    return values;
  }

 private:
  Checkpoint folder_;
  std::vector<TensorView> matrices_;
  std::vector<int64_t> starts_{0};
};

}  // namespace

void bind_quantised(pybind11::module_& module) {
  const pybind11::class_<TensorView> opaque(module, "TensorView");
  pybind11::class_<QuantisedFolder>(module, "QuantisedFolder")
      .def(pybind11::init<const std::string&>())
      .def_readonly("plain", &QuantisedFolder::plain)
      .def_readonly("quantised", &QuantisedFolder::quantised)
      .def_property_readonly("has_moved_taps", &QuantisedFolder::has_moved_taps)
      .def("view", &QuantisedFolder::view, pybind11::keep_alive<0, 1>())
      .def("decode", &QuantisedFolder::decode);
}

}  // namespace firstdiff::python

#include "harness/trace/hdf5_survey.h"

#include <fmt/format.h>

#include <cstring>
#include <set>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/text.h"

namespace firstdiff::hdf5 {
namespace {

// A message's first byte. What follows is text for an attribute or a name, and else 64-bit numbers.
enum class News : char {
  progress,
  attribute,  // its name, a zero byte, its value
  no_more_attributes,
  name,
  chunks,  // some addresses of the next values
  values,  // dtype, rows, bytes in a row, rows in a block, its Storage, the row's shape
  runs,
};

constexpr size_t kChunksInMessage = 1 << 12;

template <class Item>
std::string message_of(News news, std::span<const Item> items) {
  return std::string(1, static_cast<char>(news))
      .append(reinterpret_cast<const char*>(items.data()), items.size_bytes());
}

template <class Item>
std::vector<Item> items_in(std::string_view bytes) {
  std::vector<Item> items(bytes.size() / sizeof(Item));
  if (!items.empty()) std::memcpy(items.data(), bytes.data(), items.size() * sizeof(Item));
  return items;
}

std::vector<std::string> tensor_names(hid_t file) {
  std::vector<std::string> names;
  const auto add = [](hid_t, const char* name, const H5L_info_t*, void* out) -> herr_t {
    auto& all = *static_cast<std::vector<std::string>*>(out);
    all.emplace_back(name);
    return all.size() > limits::kTensors ? 1 : 0;
  };
  if (check(H5Literate(file, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, add, &names)) > 0)
    throw Error(fmt::format("it has more than {} tensor names", limits::kTensors));
  return names;
}

// Some releases count a chunk's address from the end of the user block, and others from the file's start.
bool has_user_block(hid_t file) {
  hsize_t bytes = 0;
  check(H5Pget_userblock(Id(H5Fget_create_plist(file)), &bytes));
  return bytes > 0;
}

class Surveyor {
 public:
  Surveyor(const platform::InputFile& source, const Send& send)
      : source_(source), send_(send), file_(open_for_reading(source)) {}

  void run(const std::string& origin, Scope scope) const {
    for (const auto& [name, text] : read_attributes(file_, origin))
      send_(message_of<char>(News::attribute, std::string(name).append(1, '\0').append(text)));
    tell(News::no_more_attributes);
    if (scope == Scope::header) return;
    for (const std::string& name : tensor_names(file_)) tell_tensor(name);
  }

 private:
  void tell(News news, const std::vector<int64_t>& numbers = {}) const {
    send_(message_of<int64_t>(news, numbers));
  }

  Dataset open(const Group& group, const std::string& name, Id type) const {
    Dataset dataset(group, name, std::move(type));
    dataset.locate_rows(source_.size(), by_address_, [this] { tell(News::progress); });
    return dataset;
  }

  void tell_tensor(const std::string& name) const {
    send_(message_of<char>(News::name, name));
    const Group group(file_, name);
    Dataset index = open(group, "index", Id(H5Tcopy(H5T_NATIVE_INT64)));
    const StoredLayout layout = index.layout();
    if (layout.row != Shape{kRunColumns} || layout.rows > static_cast<int64_t>(source_.size()))
      throw damaged_index(name);

    RowReader reader(source_, layout, name + "/index", [&] { return std::move(index); });
    std::optional<DType> first_dtype;
    std::set<DType> told;
    for (int64_t first = 0; first < layout.rows; first += layout.block_rows) {
      const auto block = reader.read(first, std::min(layout.block_rows, layout.rows - first));
      for (size_t at = 0; at < block.size(); at += sizeof(Run)) {
        Run run{};
        std::memcpy(&run, &block[at], sizeof run);
        if (run.dtype < 0 || run.dtype > static_cast<int64_t>(DType::f64)) throw damaged_index(name);
        const auto dtype = static_cast<DType>(run.dtype);
        if (!first_dtype) first_dtype = dtype;
        if (told.insert(dtype).second)
          tell_values(dtype, open(group, values_name(dtype, *first_dtype), float_type(dtype)));
      }
      send_(message_of(News::runs, block));
    }
  }

  void tell_values(DType dtype, const Dataset& values) const {
    const StoredLayout& layout = values.layout();
    if (layout.storage == Storage::flat || layout.storage == Storage::other) {
      // HDF5 does the same for every block of a flat dataset, so one shows whether it can.
      const int64_t end =
          layout.storage == Storage::flat ? std::min(layout.rows, layout.block_rows) : layout.rows;
      std::vector<std::byte> block(layout.block_rows * layout.row_bytes);
      for (int64_t first = 0; first < end; first += layout.block_rows) {
        values.read(first, std::min(layout.block_rows, layout.rows - first), block.data());
        tell(News::progress);
      }
    }
    for (std::span<const int64_t> rest = layout.chunks; !rest.empty();) {
      const auto some = rest.first(std::min(rest.size(), kChunksInMessage));
      send_(message_of(News::chunks, some));
      rest = rest.subspan(some.size());
    }
    std::vector<int64_t> numbers{static_cast<int64_t>(dtype), layout.rows, layout.row_bytes,
                                 layout.block_rows, static_cast<int64_t>(layout.storage)};
    numbers.insert(numbers.end(), layout.row.begin(), layout.row.end());
    tell(News::values, numbers);
  }

  const platform::InputFile& source_;
  const Send& send_;
  Id file_;
  bool by_address_ = !has_user_block(file_);
};

}  // namespace

void survey(const platform::InputFile& file, const std::string& origin, Scope scope, const Send& send) {
  const auto lock = lock_library();
  try {
    Surveyor(file, send).run(origin, scope);
  } catch (const Error& error) {
    throw not_a_trace(origin, error);
  }
}

void SurveyListener::receive(std::string_view message) {
  const std::string_view body = message.substr(1);
  switch (static_cast<News>(message.at(0))) {
    case News::progress:
      break;
    case News::attribute:
      attributes_[std::string(body.substr(0, body.find('\0')))] = body.substr(body.find('\0') + 1);
      break;
    case News::no_more_attributes:
      attributes(std::move(attributes_));
      break;
    case News::name:
      name(std::string(body));
      break;
    case News::chunks:
      for (const int64_t address : items_in<int64_t>(body)) chunks_.push_back(address);
      break;
    case News::values: {
      const auto numbers = items_in<int64_t>(body);
      values(static_cast<DType>(numbers.at(0)),
             {numbers.at(1), numbers.at(2), numbers.at(3), static_cast<Storage>(numbers.at(4)),
              Shape(numbers.begin() + 5, numbers.end()), std::exchange(chunks_, {})});
      break;
    }
    case News::runs:
      for (const Run& each : items_in<Run>(body)) run(each);
      break;
  }
}

Error damaged_index(const std::string& name) {
  return Error{fmt::format("the index of {} is damaged", name)};
}

InputError not_a_trace(const std::string& origin, const Error& cause) {
  return {origin, "not a whole firstdiff trace: " + printable(cause.what())};
}

}  // namespace firstdiff::hdf5

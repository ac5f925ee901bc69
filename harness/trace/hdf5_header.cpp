#include <fmt/format.h>
#include <zlib.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/text.h"
#include "harness/trace/hdf5.h"
#include "harness/trace/run_json.h"

namespace firstdiff::hdf5 {
namespace {

// HDF5 has checksums for everything but the heap in which it keeps strings.
std::string checksum_of(const Attributes& texts) {
  uLong crc = 0;
  for (const auto& [name, text] : texts) {
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(text.c_str()),
                  std::char_traits<char>::length(text.c_str()) + 1);
  }
  return fmt::format("{:08x}", crc);
}

}  // namespace

void write_header(hid_t file, const TraceHeader& header) {
  Attributes texts{{"engine", header.engine},           {"device", header.device},
                   {"kernels", header.kernels},         {"precision", header.precision.json_text()},
                   {"fingerprint", header.fingerprint}, {"scenario", header.scenario},
                   {"run", run_to_json_text(header)}};
  if (!header.schema.all().empty()) texts["schema"] = to_json_text(header.schema);
  write_text(file, "format", std::string(kFormat));
  for (const auto& [name, text] : texts) write_text(file, name.c_str(), text);
  write_text(file, "checksum", checksum_of(texts));
}

Attributes read_attributes(hid_t file, const std::string& origin) {
  if (const std::string format = read_text(file, "format"); format != kFormat)
    throw InputError(origin,
                     fmt::format("format {} is not known; this release reads {}", quote(format), kFormat));
  Attributes texts;
  for (const char* name : {"engine", "device", "kernels", "precision", "fingerprint", "scenario", "run"})
    texts[name] = read_text(file, name);
  for (const char* name : {"schema", "checksum"}) {
    if (check(H5Aexists(file, name)) > 0) texts[name] = read_text(file, name);
  }
  return texts;
}

TraceHeader parse_header(Attributes texts, const std::string& origin) {
  TraceHeader header{
      .engine = texts["engine"],
      .device = texts["device"],
      .kernels = texts["kernels"],
      .precision = Precision::parse(parse_json(texts["precision"], origin), origin + ": precision"),
      .fingerprint = texts["fingerprint"],
      .scenario = texts["scenario"]};
  parse_run(texts["run"], origin, header);
  if (texts.contains("schema")) header.schema = parse_schema(texts["schema"], origin + ": schema");
  if (const auto stored = texts.extract("checksum"); stored && stored.mapped() != checksum_of(texts)) {
    throw InputError(
        origin,
        "damaged: its steps, precision, fingerprint or names do not match their checksum. After an "
        "edit made on purpose, delete the attribute 'checksum'");
  }
  return header;
}

}  // namespace firstdiff::hdf5

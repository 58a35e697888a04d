#include "client/gpu/settings.h"

#include <cstdlib>
#include <string_view>

#include "util/errors.h"
#include "util/shared_memory.h"

namespace tiffin::gpu {
namespace {

std::string_view read_variable(const char* name) {
  const char* const value = ::secure_getenv(name);
  return value != nullptr ? value : "";
}

struct Bounds {
  std::uint64_t lowest;
  std::uint64_t highest;
  std::uint64_t unit;
  std::string_view description;
};

Result<std::uint64_t> read_number_setting(const char* name, std::uint64_t default_value,
                                          const Bounds& bounds) {
  const std::string_view text = read_variable(name);
  if (text.empty()) return default_value;
  const Result<std::uint64_t> number = parse_size(text);
  if (number.ok() && *number >= bounds.lowest && *number <= bounds.highest &&
      *number % bounds.unit == 0) {
    return *number;
  }
  return invalid("{} is '{}'; give {}, or unset it", name, printable(text), bounds.description);
}

Result<std::optional<Method>> chosen_method() {
  const std::string_view name = read_variable("TIFFIN_GPU_COPY");
  if (name.empty()) return std::optional<Method>();
  if (name == "engines") return std::optional(Method::kEngines);
  if (name == "buffered") return std::optional(Method::kBuffered);
  if (name == "kernel") return std::optional(Method::kKernel);
  return invalid("TIFFIN_GPU_COPY is '{}'; give engines, buffered or kernel, or unset it",
                 printable(name));
}

}  // namespace

Result<Settings> Settings::from_environment() {
  const Settings defaults;
  TIFFIN_LET(method, chosen_method());
  TIFFIN_LET(blocks, read_number_setting("TIFFIN_GPU_KERNEL_BLOCKS", defaults.kernel_blocks,
                                         {1, 1024, 1, "1 to 1024"}));
  TIFFIN_LET(batch, read_number_setting("TIFFIN_GPU_BATCH_SIZE", defaults.batch_bytes,
                                        {kMiB, kMaxBatchBytes, 1, "a size from 1MiB to 16MiB"}));
  TIFFIN_LET(registration,
             read_number_setting(
                 "TIFFIN_GPU_REGISTRATION_SIZE", defaults.registration_bytes,
                 {kHugePageBytes, 64 * kGiB, kHugePageBytes, "a multiple of 2MiB, up to 64GiB"}));
  TIFFIN_LET(page_tables,
             read_number_setting("TIFFIN_GPU_PAGE_TABLE_SIZE", defaults.page_table_bytes,
                                 {0, UINT64_MAX, 1, "a size, such as 1GiB"}));
  return Settings{method, static_cast<unsigned>(blocks), batch, registration, page_tables};
}

}  // namespace tiffin::gpu

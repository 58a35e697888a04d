// Registers an arena with CUDA in parts, on a background thread, so that no call waits for it.
//
// One registration of a whole arena would hold the driver's lock for minutes, and drivers refuse
// any of 512 GiB or more. A part that is registered stays so until this object is destroyed.
#pragma once

#include <memory>
#include <span>

#include "client/gpu/batch.h"
#include "client/gpu/context.h"
#include "util/shared_memory.h"

namespace tiffin::gpu {

class ArenaRegistration {
 public:
  static Result<std::unique_ptr<ArenaRegistration>> start(const Context& context,
                                                          std::shared_ptr<const Mapping> arena,
                                                          const Settings& settings);
  ArenaRegistration(const ArenaRegistration&) = delete;
  ArenaRegistration& operator=(const ArenaRegistration&) = delete;
  // Does not block. The thread unregisters the parts, and then releases the mapping.
  ~ArenaRegistration();

  HostMemory memory() const;
  // Returns the part that contains `address` if it is registered, and otherwise an empty span.
  std::span<const std::byte> registered_part(const std::byte* address) const;
  // Makes the thread continue with the part that contains `address`, which a transfer had to stage.
  void prefer(const std::byte* address);

  std::uint64_t registered_bytes() const;
  // The decrease in the GPU's free memory during the registrations.
  std::uint64_t page_table_bytes() const;
  // Returns the error that has stopped or paused the registration, if any.
  Status status() const;

 private:
  class State;
  explicit ArenaRegistration(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace tiffin::gpu

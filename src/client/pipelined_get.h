// Reads the start of a large batch from local memory. The helper threads copy the first values
// while the caller is still looking up the later ones.
#pragma once

#include <optional>
#include <span>

#include "client/lookup.h"

namespace tiffin::client {

class PipelinedGet {
 public:
  using Length = Result<std::optional<std::uint64_t>>;

  explicit PipelinedGet(Call& call) : call_(call) {}

  // Reads whole values into host buffers, and stops near the first item that needs anything else,
  // such as a miss or the disk. Returns their lengths, which may be none. It counts no reads.
  Result<std::vector<Length>> run(std::span<const GetItem> items, Keys keys);

  // Whether `lookup` of `count` keys has found part of an atomic put that run() may have missed.
  bool is_overtaken_by(const Lookup& lookup, std::size_t count) const;

 private:
  // Returns false, and changes nothing, unless all the items can be read.
  bool plan_copies(std::span<const GetItem> items, const Lookup& lookup, kernels::CopyPlan& plan);

  Call& call_;
  std::uint32_t group_at_start_ = 0;
  std::vector<Length> lengths_;
};

}  // namespace tiffin::client

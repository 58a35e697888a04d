// PutBatch describes the values of one put to BatchWriter and PipelinedPut.
#pragma once

#include <span>
#include <vector>

#include "protocol/wire/messages.h"
#include "tiffin/types.h"

namespace tiffin::client {

class PutBatch {
 public:
  virtual ~PutBatch() = default;
  virtual std::size_t size() const = 0;
  virtual wire::Reserve::Item item(std::size_t i) const = 0;
  // Returns the regions of a value, which it may build in `scratch`. It is called just before that
  // value is copied, so that a long save of KV does not begin by listing all of its pages.
  virtual std::span<const Source> regions(std::size_t i, std::vector<Source>& scratch) const = 0;
};

}  // namespace tiffin::client

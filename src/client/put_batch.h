// PutBatch describes the values of one put to BatchWriter and PipelinedPut.
#pragma once

#include <functional>
#include <vector>

#include "protocol/wire/messages.h"
#include "tiffin/types.h"

namespace tiffin::client {

struct PutBatch {
  std::vector<wire::Reserve::Item> items;
  // Appends the regions of an item's value. It is called just before that value is copied, so that
  // a long save of KV does not begin by listing all of its pages.
  std::function<void(std::size_t item, std::vector<Source>& regions)> append_regions;
};

}  // namespace tiffin::client

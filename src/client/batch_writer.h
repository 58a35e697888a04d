// BatchWriter stores many values by reserving, filling and committing as many as fit at a time. It
// first leaves a large batch to PipelinedPut, which stops when the store has no space.
#pragma once

#include <vector>

#include "client/call.h"
#include "client/put_batch.h"

namespace tiffin::client {

class BatchWriter {
 public:
  // `request` must have no items. `batch` must outlive the writer.
  BatchWriter(Call& call, wire::Reserve request, const PutBatch& batch)
      : call_(call), request_(std::move(request)), batch_(batch), results_(batch.size()) {}

  // Returns one result for each item. Call it once.
  Batch<bool> run();

 private:
  // An item that has been given space.
  struct Grant {
    std::size_t item;
    std::uint64_t offset;
  };

  Status store_next_window(std::vector<std::size_t>& left);
  Status fill_locally(std::span<const Grant> grants);
  Status fill_remotely(std::uint64_t reservation, std::span<const Grant> grants);
  void fail_as_full(const std::vector<std::size_t>& indices);

  Call& call_;
  wire::Reserve request_;
  const PutBatch& batch_;
  std::vector<Result<bool>> results_;
  bool out_of_time_ = false;  // The deadline passed during a wait for free space.
};

}  // namespace tiffin::client

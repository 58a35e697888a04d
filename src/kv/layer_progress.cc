// Implements LayerProgress.
#include "kv/block_transfer.h"
#include "util/errors.h"

namespace tiffin::kv {

LayerProgress::LayerProgress() : state_(std::make_shared<State>()) {}

bool LayerProgress::is_assured() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->assured;
}

Status LayerProgress::wait_for(std::uint32_t layer) const {
  std::unique_lock lock(state_->mutex);
  if (!state_->assured) return invalid("the load is not assured; wait for the whole load instead");
  state_->changed.wait(lock,
                       [&] { return state_->next_layer > layer || !state_->load_status.ok(); });
  return state_->load_status;
}

void LayerProgress::State::advance_to(std::uint64_t layer, const Status& status) {
  const std::scoped_lock lock(mutex);
  assured = true;
  next_layer = layer;
  load_status = status;
  changed.notify_all();
}

}  // namespace tiffin::kv

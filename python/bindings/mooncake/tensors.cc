// Binds Mooncake's calls for PyTorch tensors. A tensor is stored as a TensorHeader and its bytes.

#include "apps/mooncake/tensor_header.h"
#include "arguments.h"
#include "borrowed.h"

namespace tiffin::python::drop_in {
namespace {

using Objects = std::vector<nb::object>;

nb::module_ torch() { return nb::module_::import_("torch"); }

std::byte* data_of(nb::handle tensor) {
  return std::bit_cast<std::byte*>(nb::cast<std::uint64_t>(tensor.attr("data_ptr")()));
}

struct Packed {
  TensorHeader header;
  nb::object dense;  // Contiguous, in host memory.
};

Result<Packed> pack(nb::handle tensor) {
  if (!nb::isinstance(tensor, torch().attr("Tensor")))
    return invalid("a {} is not a tensor; give a torch.Tensor", class_name(tensor));
  const auto dtype = nb::cast<std::string>(nb::repr(tensor.attr("dtype")));
  const auto* const type = std::ranges::find(
      kTensorTypes, std::string_view(dtype).substr(dtype.find('.') + 1), &TensorType::name);
  if (type == kTensorTypes.end()) return invalid("{} cannot be stored; convert the tensor", dtype);
  try {
    nb::object dense = tensor.attr("detach")().attr("cpu")().attr("resolve_neg")();
    dense = dense.attr("contiguous")();
    const auto shape = nb::cast<std::vector<std::int64_t>>(dense.attr("shape"));
    if (shape.size() > TensorHeader::kMaxDimensions)
      return invalid("a tensor has over {} dimensions; reshape it", TensorHeader::kMaxDimensions);
    const auto header =
        TensorHeader::of(static_cast<std::size_t>(type - kTensorTypes.begin()), shape);
    if (data_of(dense) == nullptr && header.data_bytes > 0)
      return invalid("a tensor has no data; give a dense one");
    return Packed{header, dense};
  } catch (const nb::python_error& cause) {
    return invalid("a tensor's data cannot be read; give a dense one: {}",
                   printable(nb::str(cause.value()).c_str()));
  }
}

Codes put_packed(PythonStore& self, const KeyList& keys, const std::vector<Result<Packed>>& tensors,
                 const Config& config, WriteMode mode) {
  Codes codes(keys.size());
  std::vector<std::array<Source, 2>> pieces(keys.size());
  std::vector<PutItem> items;
  Indices indices;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    if (!tensors[index].ok()) {
      codes[index] = report_error(tensors[index].error());
      continue;
    }
    const auto& [header, dense] = *tensors[index];
    pieces[index] = {source_of(std::span(&header, 1)), {data_of(dense), header.data_bytes}};
    items.push_back(
        {keys[index].text, std::span(pieces[index]).first(header.data_bytes > 0 ? 2 : 1)});
    indices.push_back(index);
  }
  const Codes stored = self.put(items, config, mode, MemoryLocation::kHost);
  for (std::size_t position = 0; position < indices.size(); ++position)
    codes[indices[position]] = stored[position];
  return codes;
}

template <WriteMode kMode>
Codes put_tensors(PythonStore& self, const KeyList& keys, const Objects& tensors) {
  if (keys.size() != tensors.size()) return Codes(keys.size(), report_unequal_lists());
  std::vector<Result<Packed>> packed;
  for (const nb::object& tensor : tensors) packed.push_back(pack(tensor));
  return put_packed(self, keys, packed, {}, kMode);
}

template <WriteMode kMode>
std::int64_t put_tensor(PythonStore& self, const Key& key, const nb::object& tensor) {
  return put_tensors<kMode>(self, {key}, {tensor})[0];
}

std::int64_t publish(PythonStore& self, const Key& key, const nb::object& tensor,
                     const Config& config) {
  if (!config.preferred_segments.empty() && config.preferred_segments.size() != config.replica_num)
    return report_error(
        invalid("preferred_segments must name one segment for each of replica_num"));
  return put_packed(self, {key}, {pack(tensor)}, config, WriteMode::kPut)[0];
}

Key shard_key(const Key& key, int rank) { return {fmt::format("{}_tp_{}", key.text, rank)}; }

std::int64_t put_shards(PythonStore& self, const Key& key, const nb::object& tensor, int /*rank*/,
                        int ranks, int dimension) {
  if (ranks <= 1) return put_tensor<WriteMode::kPut>(self, key, tensor);
  const Result<Packed> whole = pack(tensor);
  if (!whole.ok()) return report_error(whole.error());
  const std::span<const std::int64_t> shape = whole->header.shape();
  if (dimension < 0 || std::cmp_greater_equal(dimension, shape.size()) ||
      shape[static_cast<std::size_t>(dimension)] % ranks != 0 ||
      std::cmp_greater(ranks, kMaxBatchKeys)) {
    return report_error(invalid("dimension {} does not split into {} equal shards; choose another",
                                dimension, ranks));
  }
  const std::int64_t length = shape[static_cast<std::size_t>(dimension)] / ranks;
  KeyList keys;
  std::vector<Result<Packed>> shards;
  for (int rank = 0; rank < ranks; ++rank) {
    keys.push_back(shard_key(key, rank));
    shards.push_back(pack(whole->dense.attr("narrow")(dimension, rank * length, length)));
    if (shards.back().ok()) shards.back()->header.set_shard(rank, ranks, dimension);
  }
  return first_failure(put_packed(self, keys, shards, {}, WriteMode::kPut));
}

std::optional<TensorHeader> header_of(std::span<const std::byte> value) {
  std::optional<TensorHeader> header = TensorHeader::read(value);
  if (!header)
    report_error(invalid("the bytes are not those of a tensor; write them with put_tensor"));
  return header;
}

nb::object dtype_of(const TensorHeader& header) {
  const std::string name(kTensorTypes.at(static_cast<std::size_t>(header.dtype)).name);
  return torch().attr(name.c_str());
}

nb::object empty_like(const TensorHeader& header) {
  return torch().attr("empty")(std::vector(header.shape().begin(), header.shape().end()),
                               "dtype"_a = dtype_of(header), "device"_a = "cpu");
}

Objects get_tensors(PythonStore& self, const KeyList& keys) {
  const auto views = self.run(std::vector<std::optional<View>>(),
                              [&](Store& store) { return store.views(views_of(keys)); });
  Objects tensors(keys.size(), nb::none());
  for (std::size_t index = 0; index < views.size(); ++index) {
    const std::optional<View>& view = views[index];
    if (!view) continue;
    const std::optional<TensorHeader> header = header_of(view->bytes());
    if (!header) continue;
    tensors[index] = empty_like(*header);
    std::byte* const data = data_of(tensors[index]);
    without_gil([&] { std::ranges::copy(view->bytes().subspan(TensorHeader::kBytes), data); });
  }
  return tensors;
}

// The CPU reads the header from the buffer, so the buffer must not be on a GPU.
bool is_on_host(Store& store, const std::byte* data) {
  if (data != nullptr && BufferRegistry::DeviceFinder(store.buffers()).device_of(data) == kHost)
    return true;
  report_error(invalid("a tensor's buffer must be in the host's memory; give such an address"));
  return false;
}

nb::object get_into(PythonStore& self, const Key& key, std::uint64_t address, std::uint64_t size) {
  const Target buffer = region_at<std::byte>(address, size);
  const std::int64_t length = self.run(kInvalid, [&](Store& store) {
    const GetItem item{key.text, {&buffer, 1}};
    return is_on_host(store, buffer.data) ? store.get({&item, 1}, MemoryLocation::kHost)[0]
                                          : kInvalid;
  });
  if (length < 0) return nb::none();
  const auto header = header_of({buffer.data, static_cast<std::size_t>(length)});
  if (!header) return nb::none();
  if (header->data_bytes == 0) return empty_like(*header);
  const nb::object data =
      nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(buffer.data + TensorHeader::kBytes),
                                        static_cast<Py_ssize_t>(header->data_bytes), PyBUF_WRITE));
  if (!data.is_valid()) throw nb::python_error();
  return torch()
      .attr("frombuffer")(data, "dtype"_a = dtype_of(*header))
      .attr("view")(std::vector(header->shape().begin(), header->shape().end()));
}

std::int64_t put_from(PythonStore& self, const Key& key, std::uint64_t address,
                      std::uint64_t size) {
  const Source value = region_at<const std::byte>(address, size);
  return self.run(kInvalid, [&](Store& store) {
    if (!is_on_host(store, value.data) || !header_of({value.data, size})) return kInvalid;
    const PutItem item{key.text, {&value, 1}};
    return store.put({&item, 1}, {}, WriteMode::kPut, MemoryLocation::kHost)[0];
  });
}

nb::object get_shard(PythonStore& self, const Key& key, int rank, int ranks, int /*dimension*/) {
  return get_tensors(self, {ranks <= 1 ? key : shard_key(key, rank)})[0];
}

}  // namespace

void bind_tensors(StoreClass& store) {
  const auto tensor = "tensor"_a.none();
  store.def("put_tensor", &put_tensor<WriteMode::kPut>, "key"_a, tensor)
      .def("upsert_tensor", &put_tensor<WriteMode::kUpsert>, "key"_a, tensor)
      .def("pub_tensor", &publish, "key"_a, tensor, "config"_a = Config())
      .def("batch_put_tensor", &put_tensors<WriteMode::kPut>, "keys"_a, "tensors_list"_a)
      .def("batch_upsert_tensor", &put_tensors<WriteMode::kUpsert>, "keys"_a, "tensors_list"_a)
      .def("put_tensor_from", &put_from, "key"_a, "buffer_ptr"_a, "size"_a)
      .def("put_tensor_with_tp", &put_shards, "key"_a, tensor, "tp_rank"_a = 0, "tp_size"_a = 1,
           "split_dim"_a = 0)
      .def(
          "get_tensor",
          [](PythonStore& self, const Key& key) { return get_tensors(self, {key})[0]; }, "key"_a)
      .def("batch_get_tensor", &get_tensors, "keys"_a)
      .def("get_tensor_into", &get_into, "key"_a, "buffer_ptr"_a, "size"_a)
      .def("get_tensor_with_tp", &get_shard, "key"_a, "tp_rank"_a = 0, "tp_size"_a = 1,
           "split_dim"_a = 0);
}

}  // namespace tiffin::python::drop_in

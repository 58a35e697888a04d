// Binds Mooncake's ReplicateConfig, BufferHandle, replica descriptors and enums.
#include <fmt/ranges.h>

#include <array>

#include "arguments.h"

namespace tiffin::python::drop_in {
namespace {

// Each enum's names, in the order of its values.
constexpr std::array kSoftPinActions{"PRESERVE", "ENABLE", "DISABLE"};
constexpr std::array kDataTypes{"UNKNOWN",    "KVCACHE",  "TENSOR",          "WEIGHT",   "SAMPLE",
                                "ACTIVATION", "GRADIENT", "OPTIMIZER_STATE", "METADATA", "GENERAL"};
constexpr std::array kStatuses{"UNDEFINED", "INITIALIZED", "PROCESSING",
                               "COMPLETE",  "REMOVED",     "FAILED"};

// No other status occurs, because a value becomes visible only when it is complete.
enum class ReplicaStatus : std::uint8_t { kComplete = 3 };

struct MemoryDescriptor {
  struct Buffer : CopyInfo {};
  Buffer buffer;
};

template <class Enum>
nb::enum_<Enum> bind_enum(nb::module_& module, const char* name,
                          std::span<const char* const> names) {
  nb::enum_<Enum> type(module, name, nb::is_arithmetic());
  for (std::size_t position = 0; position < names.size(); ++position)
    type.value(names[position], static_cast<Enum>(position));
  return type;
}

std::string describe(const Config& self) {
  const auto list = [](const auto& names) { return fmt::format("[{}]", fmt::join(names, ", ")); };
  return fmt::format(
      "ReplicateConfig: {{ replica_num: {}, nof_replica_num: {}, dfs_replica_num: {}, "
      "soft_pin_action: {}, soft_pin_ttl_ms: {}, with_hard_pin: {:d}, preferred_segments: {}{}, "
      "preferred_nof_segments: {}, prefer_alloc_in_same_node: {:d}, data_type: {}{} }}",
      self.replica_num, self.nof_replica_num, self.dfs_replica_num,
      kSoftPinActions.at(static_cast<std::size_t>(self.soft_pin_action)),
      self.soft_pin_ttl_ms ? std::to_string(*self.soft_pin_ttl_ms) : "default", self.with_hard_pin,
      list(self.preferred_segments),
      self.preferred_segment.empty()
          ? ""
          : ", preferred_segment (deprecated): " + self.preferred_segment,
      list(self.preferred_nof_segments), self.prefer_alloc_in_same_node,
      kDataTypes.at(static_cast<std::size_t>(self.data_type)),
      self.group_ids ? ", group_ids: " + list(*self.group_ids) : "");
}

void bind_config(nb::module_& module) {
  nb::class_<Config> config(module, "ReplicateConfig");
  const auto flag = [&](const char* name, bool Config::* field) {
    config.def_prop_rw(
        name, [field](const Config& self) { return self.*field; },
        [field](Config& self, Flag value) { self.*field = value.on; });
  };
  flag("with_hard_pin", &Config::with_hard_pin);
  flag("prefer_alloc_in_same_node", &Config::prefer_alloc_in_same_node);
  const auto or_none = nb::for_setter(nb::arg().none());
  config.def(nb::init<>())
      .def_rw("replica_num", &Config::replica_num)
      .def_rw("nof_replica_num", &Config::nof_replica_num)
      .def_rw("dfs_replica_num", &Config::dfs_replica_num)
      .def_rw("soft_pin_action", &Config::soft_pin_action, nb::rv_policy::copy)
      .def_rw("soft_pin_ttl_ms", &Config::soft_pin_ttl_ms, or_none)
      .def_prop_rw(
          "with_soft_pin",
          [](const Config& self) { return self.soft_pin_action == SoftPinAction::kEnable; },
          [](Config& self, Flag value) {
            self.soft_pin_action = value.on ? SoftPinAction::kEnable : SoftPinAction::kPreserve;
          })
      .def_rw("preferred_segment", &Config::preferred_segment)
      .def_rw("preferred_segments", &Config::preferred_segments)
      .def_rw("preferred_nof_segments", &Config::preferred_nof_segments)
      .def_rw("group_ids", &Config::group_ids, or_none)
      .def_rw("data_type", &Config::data_type, nb::rv_policy::copy)
      .def("__str__", &describe);
}

int export_handle(PyObject* self, Py_buffer* buffer, int flags) {
  const BufferHandle& handle = *nb::inst_ptr<BufferHandle>(self);
  return PyBuffer_FillInfo(buffer, self, handle.memory.get(), static_cast<Py_ssize_t>(handle.size),
                           0, flags);
}

void bind_buffer_handle(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(export_handle)}, {}}};
  const auto size = [](const BufferHandle& self) { return self.size; };
  nb::class_<BufferHandle>(module, "BufferHandle", nb::type_slots(slots.data()))
      .def("ptr",
           [](const BufferHandle& self) { return std::bit_cast<std::uint64_t>(self.memory.get()); })
      .def("size", size)
      .def("__len__", size);
}

void bind_descriptors(nb::module_& module) {
  nb::class_<MemoryDescriptor::Buffer>(module, "Descriptor")
      .def_ro("size", &CopyInfo::size)
      .def_ro("transport_endpoint", &CopyInfo::node);
  nb::class_<MemoryDescriptor>(module, "MemoryDescriptor")
      .def_ro("buffer_descriptor", &MemoryDescriptor::buffer);
  nb::class_<CopyInfo>(module, "ReplicaDescriptor")
      .def_prop_ro("status", [](const CopyInfo& /*self*/) { return ReplicaStatus::kComplete; })
      .def("is_memory_replica", [](const CopyInfo& self) { return self.in_memory; })
      .def("is_local_disk_replica", [](const CopyInfo& self) { return !self.in_memory; })
      // In Mooncake, a "disk replica" is one on a shared file system.
      .def("is_disk_replica", [](const CopyInfo& /*self*/) { return false; })
      .def("get_memory_descriptor", [](const CopyInfo& self) {
        if (!self.in_memory)
          throw std::runtime_error("this replica is on disk; check is_memory_replica() first");
        return MemoryDescriptor{{self}};
      });
}

}  // namespace

void bind_types(nb::module_& module) {
  bind_enum<SoftPinAction>(module, "SoftPinAction", kSoftPinActions);
  bind_enum<DataType>(module, "ObjectDataType", kDataTypes);
  bind_enum<ReplicaStatus>(module, "ReplicaStatus", kStatuses);
  bind_config(module);
  bind_buffer_handle(module);
  bind_descriptors(module);
}

}  // namespace tiffin::python::drop_in
